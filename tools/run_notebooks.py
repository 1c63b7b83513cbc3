"""Execute the notebooks and store their outputs in place. Their timings need a quiet machine.

python tools/run_notebooks.py [NOTEBOOK ...]
"""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"


def executed(path):
    """The notebook with new outputs. It starts from an empty kernel cache, as a new user does."""
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": path.parent}}
    client = NotebookClient(
        notebook, timeout=600, kernel_name="python3", record_timing=False, resources=resources
    )
    with tempfile.TemporaryDirectory() as cache:
        return client.execute(env=os.environ | {"FUSEJIT_CACHE_DIR": cache})


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or sorted(FOLDER.glob("*.ipynb")):
        nbformat.write(executed(path), path)
        print(f"ran {path.name}")
