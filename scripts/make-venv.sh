#!/bin/sh
# Makes a virtual environment in $1 with a Python 3.12+ that really runs. $PYTHON overrides the search.
set -eu
venv=$1

is_recent() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' >/dev/null 2>&1
}

if [ -z "${PYTHON:-}" ] && is_recent "$venv/bin/python" && "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    exit 0
fi

# 3.12 comes first: the pins are tested on it. A pyenv shim can exist and still fail, so each is tried.
if [ -n "${PYTHON:-}" ]; then
    set -- "$PYTHON"
else
    pyenv=${PYENV_ROOT:-${HOME:-}/.pyenv}
    set -- python3.12 "$pyenv"/versions/3.12*/bin/python python3.13 python3 python3.14 python \
        "$pyenv"/versions/3.1[3-9]*/bin/python "${HOME:-}"/.local/share/uv/python/cpython-3.1[2-9]*/bin/python3
fi

lacks_venv=
for candidate in "$@"; do
    if is_recent "$candidate"; then
        if "$candidate" -m venv --clear "$venv" >/dev/null 2>&1; then
            echo "Made $venv with $("$candidate" --version)."
            exit 0
        fi
        lacks_venv=$candidate
    fi
done

if [ -n "$lacks_venv" ]; then
    echo "$lacks_venv cannot make a virtual environment in $venv. On Debian or Ubuntu, install python3-venv." >&2
else
    echo "attnres-jax needs Python 3.12 or newer, and none was found that runs." >&2
    echo "Install one (python.org, 'uv python install 3.12', pyenv or your package manager)," >&2
    echo "or name one: make PYTHON=/path/to/python3.12" >&2
fi
exit 1
