# Sourced by the scripts beside it. Makes .venv from the pinned versions on first use, and again
# when they change. Sets ROOT to the checkout and PYTHON to the environment's interpreter.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHON=$ROOT/.venv/bin/python
export PYTHONPATH=$ROOT

# install_pinned FILE ENVIRONMENT, both relative to the checkout.
install_pinned() {
    local environment=$ROOT/$2
    local stamp=$environment/$(basename "$1")
    if ! cmp -s "$ROOT/$1" "$stamp"; then
        echo "Installing $1 into $2" >&2
        [ -x "$environment/bin/python" ] || python3 -m venv "$environment"
        "$environment/bin/python" -m pip install --quiet -r "$ROOT/$1"
        cp "$ROOT/$1" "$stamp"
    fi
}

install_inference_peers() {
    install_pinned benchmarks/requirements-inference.txt .venv/peers
    export PEER_PYTHON=$ROOT/.venv/peers/bin/python
}

install_pinned requirements.txt .venv
