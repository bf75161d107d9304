# Sourced by the other scripts. `prepare [EXTRA...]` sets $python to an interpreter that has what the
# project needs. A working torch or Triton is borrowed and never replaced: ROCm's builds of both
# would be lost to PyPI's.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=${AUTOTUNE_VENV:-.venv}
python=$venv/bin/python
# Bytecode is written as modules are first imported. That is quicker than having pip compile all of
# torch, and spares each process that a test starts from compiling our source again.
unset PYTHONDONTWRITEBYTECODE

prepare() {
    if [ ! -x "$python" ]; then
        local host=${PYTHON:-python3}
        "$host" -m venv "$venv" >/dev/null 2>&1 || "$host" -m venv --clear --without-pip "$venv"
        if "$host" -c 'import torch' 2>/dev/null; then
            borrowed_folders "$host" \
                >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
        fi
    fi
    if ! has torch; then
        if [ -e /dev/kfd ]; then
            echo "This machine has an AMD GPU: install torch for ROCm first." >&2
            exit 2
        fi
        install torch==2.13.0
    fi
    has triton || install "triton>=3.6"
    local missing
    mapfile -t missing < <("$python" scripts/missing_requirements.py "$@")
    [ ${#missing[@]} -eq 0 ] || install "${missing[@]}"
}

# The folders that a Python has beyond its standard library. pip hides whatever a .pth file adds
# from a source build, so listing the standard library too would hide that.
borrowed_folders() {
    local list='import sys; print(*filter(None, sys.path), sep="\n")'
    "$1" -c "$list" | grep -vxFf <("$1" -I -S -c "$list")
}

has() {
    "$python" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"
}

install() {
    echo "Installing $* into $venv" >&2
    "$python" -m pip install --quiet --no-compile --disable-pip-version-check "$@" >&2
}
