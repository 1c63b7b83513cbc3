import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fusejit.backends import cache

SCRIPT = (
    "import numpy as np, fusejit; x = np.arange(50.0);"
    "assert np.array_equal(fusejit.jit(lambda x: x * x + 2, strict=True)(x), x * x + 2);"
    "print(fusejit.stats().compiles)"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEJIT_CACHE_DIR", str(tmp_path / "cache"))
    return cache.folder()


def compiles_in_a_new_process():
    return int(subprocess.check_output([sys.executable, "-c", SCRIPT], text=True))


def fetch(*key, built=b"built"):
    return cache.fetch(key, lambda: built, None)


def test_a_second_process_compiles_nothing():
    assert [compiles_in_a_new_process() for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-200] + bytes([b[-200] ^ 1]) + b[-199:]],
    ids=["truncated", "empty", "altered"],
)
@pytest.mark.slow
def test_a_damaged_entry_is_compiled_again_and_replaced(damage, folder):
    compiles_in_a_new_process()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))

    assert [compiles_in_a_new_process() for _ in range(2)] == [1, 0]


@pytest.mark.slow
def test_four_writers_at_once_leave_whole_entries(folder):
    writers = [subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.DEVNULL) for _ in range(4)]

    assert [writer.wait() for writer in writers] == [0] * 4
    assert {path.suffix for path in folder.iterdir()} == {".kernel"}
    assert compiles_in_a_new_process() == 0


def test_an_entry_of_another_processor_or_version_is_not_read(folder, monkeypatch):
    fetch("source", "zen", built=b"for zen")
    (entry,) = folder.iterdir()
    assert fetch("source", "neoverse") == b"built"
    (other,) = set(folder.iterdir()) - {entry}

    other.write_bytes(entry.read_bytes())
    assert fetch("source", "neoverse") == b"built"
    assert fetch("source", "zen") == b"for zen"
    monkeypatch.setattr(cache, "FORMAT", "a later format")
    assert fetch("source", "zen") == b"built"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES], ids=errno.errorcode.get)
def test_a_full_or_read_only_folder_costs_only_the_caching(code, folder, monkeypatch):
    def fail(path, data):
        path.touch()
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", fail)

    assert fetch("key") == b"built"
    assert list(folder.iterdir()) == []


def test_a_file_where_the_folder_should_be_costs_only_the_caching(folder):
    folder.parent.write_text("in the way")

    assert compiles_in_a_new_process() == 1


@pytest.mark.skipif(sys.platform != "win32", reason="others have owners and modes")
def test_only_a_folder_in_the_users_profile_is_trusted():
    assert cache.is_private(Path.home()) and not cache.is_private(Path.home().parent)


@pytest.mark.posix
def test_the_folder_is_private_and_is_ignored_if_others_can_write_to_it(folder):
    fetch("key", built=b"first")
    assert folder.stat().st_mode & 0o777 == 0o700

    folder.chmod(0o777)

    assert fetch("key", built=b"second") == b"second"


def test_the_oldest_entries_go_when_the_cache_is_full_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 3500)
    monkeypatch.setattr(cache, "TRIM_EVERY", 1)
    fetch("0", built=bytes(1000))
    (folder / "notes.txt").write_text("not an entry")

    for k in range(1, 9):
        for path, status in cache.entries():
            os.utime(path, (0, status.st_mtime - 10))
        fetch(str(k), built=bytes(1000))

    assert len(cache.entries()) == 3
    assert (fetch("8"), fetch("0")) == (bytes(1000), b"built")
    assert (folder / "notes.txt").exists()
