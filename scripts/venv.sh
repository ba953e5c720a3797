# Sourced by the scripts beside it. Makes .venv from the pinned versions on first use, and again
# when they change. Sets ROOT to the checkout and PYTHON to the environment's interpreter.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHON=$ROOT/.venv/bin/python
export PYTHONPATH=$ROOT

install_pinned() {
    local stamp=$ROOT/.venv/${1//\//-} version
    if ! cmp -s "$ROOT/$1" "$stamp"; then
        version=$(<"$ROOT/.python-version")
        [ -x "$PYTHON" ] || (cd "$ROOT" && "python$version" -m venv .venv)
        if [[ $("$PYTHON" --version) != "Python $version".* ]]; then
            echo "$ROOT/.venv does not have Python $version. Delete it, and run this again." >&2
            return 1
        fi
        echo "Installing $1 into .venv" >&2
        "$PYTHON" -m pip install --quiet -r "$ROOT/$1" "${@:2}"
        cp "$ROOT/$1" "$stamp"
    fi
}

# econml needs an older NumPy and scikit-learn, so the peers have a folder that only benchmarks see.
use_peers() {
    install_pinned benchmarks/requirements.txt --upgrade --target "$ROOT/.venv/peers" \
        -c <(grep -Ev '^(numpy|scikit-learn)==' "$ROOT/requirements.txt")
    PYTHONPATH=$ROOT:$ROOT/.venv/peers
}

install_pinned requirements.txt
