"""The notebooks run from top to bottom, and are stored with their outputs."""

import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

CHECKOUT = Path(__file__).parents[1]
NOTEBOOKS = sorted((CHECKOUT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@each_notebook
def test_it_is_stored_as_one_clean_run(path):
    cells = code_cells(nbformat.read(path, as_version=4))

    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs
    assert not [each for each in outputs if each.output_type == "error" or each.get("name") == "stderr"]


@pytest.mark.slow
@each_notebook
def test_it_runs_and_plots(path, tmp_path, monkeypatch):
    if "BENCH_RESULTS" in path.read_text() and not (CHECKOUT / "bench/results/cpu.json").exists():
        smoke = ["--rows=softmax", "--sizes=2^8", "--seconds=0.01", "--contenders", "fusejit", "numpy"]
        subprocess.run([sys.executable, CHECKOUT / "bench/run.py", *smoke, "--out", tmp_path], check=True)
        (tmp_path / "results.json").rename(tmp_path / "cpu.json")
        monkeypatch.setenv("BENCH_RESULTS", str(tmp_path))
    notebook = runpy.run_path(str(CHECKOUT / "tools/run_notebooks.py"))["executed"](path)

    shown = [output.get("data", {}) for cell in code_cells(notebook) for output in cell.outputs]
    assert any("image/png" in data for data in shown)
    reports = [data["text/html"] for data in shown if "<summary>Graph" in data.get("text/html", "")]
    assert all("<svg" in report and "line used" in report for report in reports)
