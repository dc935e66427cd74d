# Sourced by the scripts beside it. Makes .venv, which also sees the packages of the Python that made it, so that a
# PyTorch that is already installed is used as it is. PYTHON names that Python.
set -eu
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python

if [ ! -e .venv/ready ]; then
    "${PYTHON:-python3}" -m venv --clear .venv
    "${PYTHON:-python3}" - >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/outer.pth" <<'PYTHON'
import site

for folder in [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages():
    print(folder)  # pip keeps a folder out of its isolated builds only if it is listed so
    print(f"import site; site.addsitedir({folder!r})")
PYTHON
    touch .venv/ready
fi
unset PYTHONDONTWRITEBYTECODE  # pip compiles nothing here, as few of the modules that it installs are ever imported
export PYTHONPATH="$PWD/python${PYTHONPATH:+:$PYTHONPATH}"

has() { "$python" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"; }
has_gpu() { "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; }
install() {
    echo "installing $*" >&2
    "$python" -m pip install -q --disable-pip-version-check --no-compile "$@" >&2
}

has numpy || install numpy
has torch || install torch==2.13.0
if ! has triton && has_gpu; then install "triton>=3.6"; fi
