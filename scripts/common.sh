# Shared by the scripts, which run in the repository's root.

# Makes the Python environment, or takes the one in UNDIVIDED_VENV, and puts it on the path with any named packages.
use_python() {
    local venv=${UNDIVIDED_VENV:-$PWD/.venv}
    [ -x "$venv/bin/python" ] || python3 -m venv "$venv"
    export PATH="$venv/bin:$PATH"
    [ $# -eq 0 ] || python -m pip install --quiet --disable-pip-version-check "$@"
}

# Builds the wheel, alone in a folder.
build_wheel() {
    rm -f "$1"/undivided-*.whl
    maturin build --release --locked --out "$1"
}

# Installs the wheel of one folder into another, and puts that first on the paths. No environment is changed.
use_wheel() {
    rm -rf "$2"
    python3 -m pip install --quiet --disable-pip-version-check --no-index --no-deps --target "$2" "$1"/undivided-*.whl
    export PYTHONPATH="$2" PATH="$2/bin:$PATH"
}
