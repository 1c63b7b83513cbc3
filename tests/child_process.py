"""Scripts that signal, fork or may crash run in a process of their own."""

import os
import subprocess
import sys
import textwrap


def run_script(script, folder, **environment):
    """The words that it prints."""
    path = folder / "script.py"
    path.write_text("import numpy as np, fusejit\n" + textwrap.dedent(script))
    return subprocess.check_output(
        [sys.executable, path], env=os.environ | environment, text=True, timeout=200
    ).split()
