"""The benchmark commands run, and refuse to time a wrong result. No test looks at how long anything took."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import publish_gpu
import pytest
from suite.contenders import CPU_CONTENDERS, Contender, NumPy
from suite.measuring import Bench
from suite.oracles import NumPyOracle, digest, disagreement
from suite.results import Result, Run, attempt, judge, with_timing
from suite.rows import DRAW_PERIOD, Case, Row, rows_of
from suite.targets import LARGE, cpu_targets
from suite.workers import Failure, Worker

CHECKOUT = Path(__file__).parents[1]
QUICK = ["--sizes", "2^8", "--seconds", "0.001"]
TRIAD = Case(Row("main", "triad"), 2**8)


def run_script(script, *arguments, status=0):
    command = [sys.executable, CHECKOUT / script, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished.stdout + finished.stderr


def timed_cells(path):
    results = json.loads(path.read_text())["results"]
    assert [each for each in results if each["status"] != "right" or each["seconds"] is None] == []
    return {(each["row"], each["contender"]) for each in results}


@pytest.mark.slow
def test_every_row_is_checked_timed_and_saved(tmp_path):
    printed = run_script(
        "bench/run.py", *QUICK, "--contenders", "fusejit", "numpy", "--no-probes", "--out", tmp_path
    )

    assert len(timed_cells(tmp_path / "results.json")) == 2 * 19
    assert "total_variation_grad" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    assert "not measured" in printed


@pytest.mark.slow
def test_stored_peers_are_labelled_and_left_intact(tmp_path):
    stored = tmp_path / "results.json"
    Run("main", "another machine", results=[Result("triad", 2**8, "jax", "right", "", 1.0, 0.1)]).save(stored)
    before = stored.read_text()

    options = ["--contenders", "fusejit", "--rows", "triad", "--against", stored, "--out", tmp_path]
    printed = run_script("bench/run.py", *QUICK, *options)

    assert "NOT FROM ONE RUN" in printed and "jax (stored)" in printed
    assert stored.read_text() == before
    assert timed_cells(tmp_path / "results-retimed.json") == {("triad", "fusejit"), ("triad", "jax")}


@pytest.mark.parametrize(
    ("option", "message"),
    [("--rows", "no row matches"), ("--sizes", "a size is"), ("--against", "does not hold the results")],
)
def test_a_bad_option_is_refused_by_name(option, message, tmp_path):
    assert message in run_script("bench/run.py", option, tmp_path / "nothing", status=2)


@pytest.mark.parametrize("size", [100, 300_001])
@pytest.mark.parametrize("position", [0, 77, -1])
@pytest.mark.parametrize("error", [0.5, np.nan])
def test_one_wrong_element_is_found(size, position, error, rng):
    host, right = Contender(on_gpu=False), rng.uniform(1, 2, size)
    rounded, wrong = right.astype(np.float32), right.astype(np.float32)
    wrong[position] += error
    verdict = lambda array: disagreement([digest(host, array)], [digest(host, right)], "float32", False)

    assert verdict(rounded) is None
    assert "result 0" in verdict(wrong)
    assert "float64, not float32" in verdict(right)
    assert "shape" in verdict(rounded[None])


def test_a_wrong_result_is_never_timed(tmp_path):
    class Careless(NumPy):
        def build(self, row, size):
            return lambda a, b, c: 2 * a + 3 * b

    worker = Worker(Careless, False, tmp_path)
    calls, answers = Bench(Careless, False).first_calls(TRIAD), Bench(NumPyOracle, False).answers(TRIAD)
    result = with_timing(judge("careless", worker, TRIAD, calls, answers), worker, "time", TRIAD, 0.001)

    assert (result.status, result.seconds) == ("wrong", None)


def test_a_worker_outlives_an_error_and_a_crash(tmp_path):
    with Worker(NumPy, False, tmp_path) as worker:
        assert "KeyError" in str(attempt(worker, "answers", Case(Row("main", "unknown"), 2**8)))
        os.kill(worker._process.pid, 9)
        assert isinstance(attempt(worker, "answers", TRIAD), Failure)
        assert worker.ask("answers", TRIAD)[0].shape == (2**8,)


def test_large_arguments_repeat_their_draws_and_keep_their_shapes():
    gates, c, weight = Row("main", "lstm_cell", (0, 1)).arguments(2**21, np, np.asarray)

    assert (gates.shape, c.shape, weight.shape) == ((2048, 1024), (2048, 256), (2048, 256))
    assert weight.dtype == np.float32
    assert np.array_equal(gates.ravel()[:100], gates.ravel()[DRAW_PERIOD:][:100])


def test_targets_use_the_faster_peer_and_own_up_to_missing_rows():
    seconds = {"triad": (1, 8, 9), "gelu": (2, 5, 1), "adam": (1, 100, None)}
    names = ("fusejit", "jax", "torch.compile")
    results = [
        Result(row, LARGE, name, "right", seconds=time)
        for row, times in seconds.items()
        for name, time in zip(names, times, strict=True)
    ]
    verdicts = cpu_targets(Run("main", "", results=results))
    mean, worst = (each for each in verdicts if each.target.startswith("2**22 against"))

    assert (mean.measured, mean.outcome) == ("2.00x", "missed on 2 of 19 rows")
    assert worst.measured.startswith("worst 0.50x (gelu)") and worst.outcome == "missed on 2 of 19 rows"


def test_the_demo_recovers_the_true_parameters():
    printed = run_script("examples/demo.py")

    pairs = np.array(re.findall(r"^(?:share|mean \d|width \d) +(\S+) +(\S+)$", printed, re.MULTILINE), float)
    assert pairs.shape == (5, 2)
    np.testing.assert_allclose(pairs[:, 0], pairs[:, 1], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stem"), [("main", "results"), ("other", "results-other"), ("loops", "results-loops")]
)
def test_every_peer_agrees_with_the_oracle(name, stem, tmp_path):
    peers = [peer for peer in CPU_CONTENDERS if peer != "torch.compile"]
    run_script(
        "bench/run.py", *QUICK, "--set", name, "--contenders", *peers, "--no-probes", "--out", tmp_path
    )

    cells = timed_cells(tmp_path / f"{stem}.json")
    assert cells >= {(row.name, peer) for row in rows_of(name) for peer in ("fusejit", "jax")}


@pytest.mark.slow
def test_torch_compile_and_the_probes_run(tmp_path):
    """On two rows, since it takes seconds to compile each."""
    run_script(
        "bench/run.py",
        *QUICK,
        "--rows",
        "softmax*",
        "--contenders",
        "fusejit",
        "torch.compile",
        "--out",
        tmp_path,
    )

    assert ("softmax_grad", "torch.compile") in timed_cells(tmp_path / "results.json")


@pytest.mark.slow
def test_loop_programs_are_checked_and_timed_beside_numba(tmp_path):
    rows = ["--rows", "time_warp", "levinson"]
    printed = run_script("bench/loops.py", *rows, "--scale", "1", "--seconds", "0", "--out", tmp_path)

    assert re.search(r"time_warp +\|[^|]+\| +\d", printed) and "textbook programs against Numba" in printed


@pytest.mark.slow
def test_draws_and_solvers_are_checked_and_timed(tmp_path):
    printed = run_script("bench/libraries.py", "--seconds", "0.001", "--out", tmp_path)

    assert "dropout_training" in printed and "faster than finite differences" in printed


@pytest.mark.slow
def test_the_gpu_check_goes_on_to_the_benchmark_after_failed_tests(tmp_path):
    failing = tmp_path / "test_failing.py"
    failing.write_text("import pytest\n\n@pytest.mark.gpu\ndef test_fails():\n    raise RuntimeError\n")

    rows = ["--rows", "adam", "lstm_cell*", "logistic_nll", "total_variation"]
    options = ["--tests", failing, "--out", tmp_path, "--rehearse", *rows, *QUICK]
    printed = run_script("bench/gpu_check.py", *options, status=1)

    assert "1 failed" in printed and "benchmark: passed" in printed and "REHEARSAL" in printed
    assert len(timed_cells(tmp_path / "gpu.json")) == 4 * 6 + 4


@pytest.mark.slow
def test_loops_and_derivatives_join_a_gpu_run(tmp_path):
    Run("main", "REHEARSAL", results=[Result("triad", 64, "fusejit", "right", seconds=1)]).save(
        tmp_path / "gpu.json"
    )

    rows = ["--rows", "jacobi_2d", "tiny_jacobian"]
    run_script("bench/gpu_programs.py", "--rehearse", *rows, "--seconds", "0.001", "--out", tmp_path)

    added = {(row, name) for row in rows[1:] for name in ("fusejit", "jax")}
    assert timed_cells(tmp_path / "gpu.json") == {("triad", "fusejit"), *added}
    run_script("bench/publish_gpu.py", tmp_path / "gpu.json", status=2)


def test_a_gpu_run_replaces_only_its_section_of_the_manual():
    times = {"fusejit": 1e-3, "jax": 3e-3, "torch.compile": 2e-3}
    results = [Result("triad", 2**26, name, "right", seconds=time) for name, time in times.items()]

    page = publish_gpu.with_section(
        "## CPU\na\n\n## GPU\nold\n\n## Next\nb\n", Run("main", "H100", results=results)
    )

    assert page.startswith("## CPU\na\n\n## GPU\n\nH100") and page.endswith("|\n\n## Next\nb\n")
    assert re.search(r"`triad` +\| +1 ms.*2.00x", page) and "old" not in page


@pytest.mark.slow
def test_models_and_stencils_are_checked_and_timed(tmp_path):
    options = ["--seconds", "0.001", "--out", tmp_path]
    run_script(
        "bench/run.py", "--set", "models", "--rows", "small*", "--contenders", "fusejit", "jax", *options
    )
    printed = run_script("bench/stencil_loops.py", "--rows", "heat_1d", "--sizes", "16", "--out", tmp_path)

    assert len(timed_cells(tmp_path / "results-models.json")) == 4
    assert re.search(r"heat_1d +\| +2\*\*16 \| +\d", printed)


@pytest.mark.slow
def test_derivatives_are_checked_and_timed_beside_jax(tmp_path):
    rows = ["--rows", "tiny_jacobian", "groups_*"]
    printed = run_script("bench/derivatives.py", *rows, "--seconds", "0.001", "--out", tmp_path)

    assert re.search(r"tiny_jacobian +\| +\d", printed) and "600,000" in printed
    assert (tmp_path / "results-derivatives.md").read_text(encoding="utf-8") in printed
