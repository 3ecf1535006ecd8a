# shellcheck shell=sh
# Puts the environment at $CONDA_PREFIX to use, in an image or outside one.
export CONDA_PREFIX
export PATH="$CONDA_PREFIX/bin:$PATH"
export PYTHONNOUSERSITE=1

# While Apptainer reads this file the user's own variables are hidden in __exported_env__, and must not be replaced.
torchkiln_is_set() {
    case "
${__exported_env__:-}" in *"
$1="*) return 0 ;; esac
    eval "[ -n \"\${$1:-}\" ]"
}

# Sets torchkiln_cache to a folder of this user's own in /tmp. Someone else's folder could feed us their code.
torchkiln_own_folder() {
    torchkiln_cache=/tmp/torchkiln-cache-$(id -u)
    mkdir -m 700 "$torchkiln_cache" 2>/dev/null || env test -O "$torchkiln_cache"
}

# Does the same if the usual place for caches cannot be written.
torchkiln_spare_cache() {
    ! torchkiln_is_set XDG_CACHE_HOME || return 1
    set -- "${HOME:-/nowhere}/.cache"
    [ -e "$1" ] || set -- "${HOME:-/nowhere}"
    # Apptainer's own `test` takes no folder for writable.
    ! env test -w "$1" && torchkiln_own_folder
}

if torchkiln_spare_cache; then
    torchkiln_is_set NUMBA_CACHE_DIR || export NUMBA_CACHE_DIR="$torchkiln_cache/numba"
    torchkiln_is_set TORCH_EXTENSIONS_DIR || export TORCH_EXTENSIONS_DIR="$torchkiln_cache/torch_extensions"
fi

# A DataLoader's workers make sockets in TMPDIR, and a socket's path has at most 107 bytes. So a long one gets a link.
torchkiln_folder="
${__exported_env__:-}
TMPDIR=${TMPDIR:-}"
torchkiln_folder=${torchkiln_folder#*"
TMPDIR="}
torchkiln_folder=${torchkiln_folder%%"
"*}
if [ "${#torchkiln_folder}" -gt 64 ] && torchkiln_own_folder; then
    torchkiln_link=$torchkiln_cache/$(printf %s "$torchkiln_folder" | cksum | tr ' ' -)
    ln -sn "$torchkiln_folder" "$torchkiln_link" 2>/dev/null || true
    [ "$(readlink "$torchkiln_link")" != "$torchkiln_folder" ] || export TMPDIR="$torchkiln_link"
fi

# torch asks for the user's name, and many nodes have no passwd entry that could give it.
if ! torchkiln_is_set USER && ! torchkiln_is_set LOGNAME; then
    USER=$(id -un 2>/dev/null) || USER=user$(id -u)
    export USER
fi

# conda puts fonts in PREFIX/fonts, and Pillow looks for them in the folder "fonts" of each of these.
export XDG_DATA_DIRS="${XDG_DATA_DIRS:-/usr/local/share:/usr/share}:$CONDA_PREFIX:/usr"

# Mesa registers its renderer here. The usual folders come first, since NVIDIA's driver registers there.
if [ -d "$CONDA_PREFIX/share/glvnd/egl_vendor.d" ] && ! torchkiln_is_set __EGL_VENDOR_LIBRARY_DIRS; then
    export __EGL_VENDOR_LIBRARY_DIRS="/etc/glvnd/egl_vendor.d:/usr/share/glvnd/egl_vendor.d:$CONDA_PREFIX/share/glvnd/egl_vendor.d"
fi

# torch does not search conda's layout of CUDA, nor the headers that come with its own wheels.
if [ -e "$CONDA_PREFIX/bin/nvcc" ]; then
    export CUDA_HOME="$CONDA_PREFIX"
    for torchkiln_folder in "$CONDA_PREFIX"/targets/* "$CONDA_PREFIX"/lib/python3.*/site-packages/nvidia/*; do
        [ ! -d "$torchkiln_folder/include" ] || export CPATH="${CPATH:+$CPATH:}$torchkiln_folder/include"
    done
fi
# Extensions link with this library, which some of conda's builds of torch keep outside the folder that torch names.
if [ -e "$CONDA_PREFIX/lib/libtorch_python.so" ]; then
    for torchkiln_folder in "$CONDA_PREFIX"/lib/python3.*/site-packages/torch; do
        [ -e "$torchkiln_folder/lib/libtorch_python.so" ] ||
            export LIBRARY_PATH="${LIBRARY_PATH:+$LIBRARY_PATH:}$CONDA_PREFIX/lib"
    done
fi
unset torchkiln_cache torchkiln_folder torchkiln_link
unset -f torchkiln_is_set torchkiln_own_folder torchkiln_spare_cache

# Packages such as GDAL and OpenJDK set their variables here.
for torchkiln_script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    if [ -f "$torchkiln_script" ]; then
        # shellcheck source=/dev/null
        . "$torchkiln_script" >/dev/null 2>&1
    fi
done
unset torchkiln_script
