# Sourced by the other scripts. `use_environment NAME REQUIREMENT` puts .venv/NAME on the PATH,
# having installed the project there if it is new or setup.py has changed.
cd "$(dirname "$0")/.." || exit

use_environment() {
    environment="$PWD/.venv/$1"
    if ! cmp -s setup.py "$environment/setup.py"; then
        python=${PYTHON:-python3}
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "grpo_jax needs Python 3.11 or newer. Name one in PYTHON." >&2
            exit 1
        }
        echo "Installing into $environment." >&2
        "$python" -m venv "$environment"
        "$environment/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$2"
        cp setup.py "$environment/setup.py"
    fi
    PATH="$environment/bin:$PATH"
}
