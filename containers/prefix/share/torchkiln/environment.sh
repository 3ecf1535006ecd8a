# shellcheck shell=sh
# Puts the environment at $CONDA_PREFIX to use, in an image or outside one.
export CONDA_PREFIX
export PATH="$CONDA_PREFIX/bin:$PATH"
export PYTHONNOUSERSITE=1

# numba stops if it can cache neither beside its code nor in the home folder.
torchkiln_numba_cache() {
    # While Apptainer reads this file the user's own variables are hidden in __exported_env__, and must not be replaced.
    case "${NUMBA_CACHE_DIR:+NUMBA_CACHE_DIR=}${XDG_CACHE_HOME:+XDG_CACHE_HOME=}${__exported_env__:-}" in
    *NUMBA_CACHE_DIR=* | *XDG_CACHE_HOME=*) return 0 ;;
    esac
    set -- "${HOME:-/nowhere}/.cache" "/tmp/torchkiln-numba-$(id -u)"
    [ -e "$1" ] || set -- "${HOME:-/nowhere}" "$2"
    # Apptainer's own `test` takes no folder for writable. Someone else's folder in /tmp could feed us their code.
    if ! env test -w "$1" && { mkdir -m 700 "$2" 2>/dev/null || env test -O "$2"; }; then
        export NUMBA_CACHE_DIR="$2"
    fi
}
for torchkiln_numba in "$CONDA_PREFIX"/lib/python3*/site-packages/numba; do
    [ ! -e "$torchkiln_numba" ] || torchkiln_numba_cache
done
unset torchkiln_numba
unset -f torchkiln_numba_cache

# Packages such as GDAL and OpenJDK set their variables here.
for torchkiln_script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    if [ -f "$torchkiln_script" ]; then
        # shellcheck source=/dev/null
        . "$torchkiln_script" >/dev/null 2>&1
    fi
done
unset torchkiln_script
