# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# Sourced by tools/demo and tools/test. Enters the checkout, and makes
# .venv-tools there with Nova and this package in it. (tox takes the name
# .venv for a file of its own.)

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

find_python() {
    local name
    for name in ${PYTHON:-python3 python3.11 python3.12 python3.13 python}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
            2>/dev/null; then
            echo "$name"
            return
        fi
    done
    echo 'nova-epyc needs Python 3.11 or later; set PYTHON to one.' >&2
    return 1
}

# The copy is made last, so an interrupted install is done again.
if ! cmp -s pyproject.toml .venv-tools/pyproject.toml; then
    echo 'Installing Nova and nova-epyc into .venv-tools ...' >&2
    python=$(find_python) || exit
    "$python" -m venv .venv-tools >&2 || exit
    .venv-tools/bin/python -m pip install --quiet --no-compile \
        --editable '.[test]' 'nova==34.0.0' >&2 || exit
    cp pyproject.toml .venv-tools/pyproject.toml
fi
export PATH="$PWD/.venv-tools/bin:$PATH"
# Without byte code, every import of Nova takes several times as long.
unset PYTHONDONTWRITEBYTECODE
