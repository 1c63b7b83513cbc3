#!/usr/bin/env bash
# Runs the CUDA and front-end tests under Python 3.12 with NumPy 2.5, which is what GPU machines have,
# and the tests of threads and annotations under free-threaded Python 3.14.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${1:-.venv}-3.12

find_python() {
    for candidate in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python; do
        if "$candidate" -c "" 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "These tests need Python 3.12: put python3.12 on PATH, or install it with pyenv." >&2
    return 1
}

if [ ! -x "$venv/bin/python" ]; then
    python=$(find_python)
    "$python" -m venv "$venv"
fi
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
    -e ".[emulator]" "numpy==2.5.*" cloudpickle hypothesis ml_dtypes mpmath pytest pytest-xdist scipy tqdm
"$venv/bin/python" -m pytest -n auto -m "not slow" \
    tests/test_{cuda_code,emulator,schedules,edge_cases,jit,guards,effects,substitution,cpu_runtime}.py \
    tests/test_{host_calls,unknown_code,identity,float_traps,whole_gradients}.py

free=${1:-.venv}-3.14t
if [ ! -x "$free/bin/python" ]; then
    if python3.14t -c "" 2>/dev/null; then
        python3.14t -m venv "$free"
    elif command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$(realpath -m "$free")" -c conda-forge python-freethreading=3.14 pip
    else
        echo "Skipped the tests without the GIL: they need python3.14t or micromamba on PATH." >&2
        exit
    fi
fi
"$free/bin/python" -m pip install --quiet --disable-pip-version-check -e . pytest
"$free/bin/python" -X gil=0 -m pytest tests/test_{threads,annotations}.py -k "not emulator"
