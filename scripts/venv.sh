# Sourced by the scripts beside it. Makes .venv from the pinned versions on first use, and again
# when they change. Sets ROOT to the checkout and PYTHON to the environment's interpreter.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHON=$ROOT/.venv/bin/python
export PYTHONPATH=$ROOT

install_pinned() {
    local stamp=$ROOT/.venv/${1//\//-}
    if ! cmp -s "$ROOT/$1" "$stamp"; then
        echo "Installing $1 into .venv" >&2
        "$PYTHON" -m pip install --quiet -r "$ROOT/$1" "${@:2}"
        cp "$ROOT/$1" "$stamp"
    fi
}

# econml needs an older NumPy and scikit-learn, so the peers have a folder that only benchmarks see.
use_peers() {
    install_pinned benchmarks/requirements.txt --upgrade --target "$ROOT/.venv/peers"
    PYTHONPATH=$ROOT:$ROOT/.venv/peers
}

if ! cmp -s "$ROOT/.python-version" "$ROOT/.venv/.python-version"; then
    (cd "$ROOT" && "python$(<.python-version)" -m venv --clear .venv && cp .python-version .venv)
fi
install_pinned requirements.txt
