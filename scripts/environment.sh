# Sourced by the other scripts, which it takes to the repository's root.
cd "$(dirname "$0")/.." || exit

# `use_environment NAME REQUIREMENT [INSTALLER]` puts .venv/NAME on the PATH, having installed the
# project there if it is new or setup.py has changed.
use_environment() {
    environment="$PWD/.venv/$1"
    if ! cmp -s setup.py "$environment/setup.py"; then
        echo "Installing into $environment." >&2
        make_environment "$environment"
        "${3:-pip_install}" --editable "$2"
        cp setup.py "$environment/setup.py"
    fi
    PATH="$environment/bin:$PATH"
}

# Makes a virtual environment in the given folder. The installers below then install into it.
make_environment() {
    environment=$1
    python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "grpo_jax needs Python 3.11 or newer. Name one in PYTHON." >&2
        exit 1
    }
    "$python" -m venv "$environment"
}

pip_install() {
    "$environment/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

# Installs several times as fast, and leaves each file's bytecode to its first import. uv does not
# read pip's settings, so it is told of any mirror and local wheels. If it fails, pip takes over.
uv_install() {
    pip_install uv
    settings=$("$environment/bin/python" -m pip config list)
    mirror=$(echo "$settings" | sed -n "s/^[^=]*\.index-url='\(.*\)'/\1/p" | head -n 1)
    wheels=$(echo "$settings" | sed -n "s/^[^=]*\.find-links='\(.*\)'/\1/p" | head -n 1)
    "$environment/bin/uv" pip install --quiet --python "$environment" \
        ${mirror:+"--default-index=$mirror"} ${wheels:+"--find-links=$wheels"} "$@" ||
        pip_install "$@"
}

# Puts the test tools on the PATH, and lets Python keep the bytecode that `uv_install` left out.
use_test_environment() {
    unset PYTHONDONTWRITEBYTECODE
    use_environment test '.[test]' uv_install
}
