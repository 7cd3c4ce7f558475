# Functions that create virtual environments, for the other scripts to source from the repository root.

python_version=$(<.python-version)
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-1}  # a proxy's or a mirror's certificate is only in the system's store

exit_with_error() {
    echo "Error: $*" >&2
    exit 1
}

# Sets $uv to the uv on the PATH, or else to a private copy that is installed from PyPI on first use.
ensure_uv() {
    uv=$(command -v uv) && "$uv" --version &>/dev/null && return
    local directory=${XDG_CACHE_HOME:-$HOME/.cache}/earmark/uv
    uv=$directory/bin/uv
    "$uv" --version &>/dev/null && return
    echo "Installing uv into $directory." >&2
    # From /, because a version manager's python3 fails here when it lacks the version in .python-version.
    (cd / && python3 -m venv --clear "$directory") ||
        exit_with_error "Installing uv needs python3 with its venv module (on Debian: apt install python3-venv)."
    "$directory/bin/python" -m pip install --quiet --disable-pip-version-check --only-binary :all: uv ||
        exit_with_error "pip could not install uv. Check the connection to PyPI, or put uv on the PATH."
}

# Fails if the virtual environment $1 is absent or broken, has another Python version, or was created at another path.
is_venv_usable() (
    [[ -f $1/pyvenv.cfg && $("$1/bin/python" --version) == "Python $python_version."* ]] &&
        source "$1/bin/activate" && [[ $VIRTUAL_ENV -ef $1 ]]
) 2>/dev/null

# Creates the virtual environment $1, or replaces it if it is stale. Deletes nothing but a virtual environment.
ensure_venv() {
    is_venv_usable "$1" && return
    if [[ -f $1/pyvenv.cfg ]]; then
        echo "Rebuilding $1: it is broken, was moved, or is not on Python $python_version." >&2
    elif [[ -e $1 && -n $(ls -A "$1") ]]; then
        exit_with_error "$1 exists and is not a virtual environment. Move it, and run this command again."
    fi
    ensure_uv
    if ! "$uv" python find --system --no-project "$python_version" &>/dev/null; then
        echo "Python $python_version was not found; downloading it with uv." >&2
        "$uv" python install --no-bin "$python_version" ||
            exit_with_error "Earmark needs Python $python_version, which is not installed and could not be downloaded." \
                "Install it so that python$python_version is on the PATH, and run this command again."
    fi
    "$uv" venv --quiet --no-project --clear --seed --python "$python_version" "$1"
}
