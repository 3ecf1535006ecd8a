# shellcheck shell=sh
# Puts the environment at $CONDA_PREFIX to use, in an image or outside one.
export CONDA_PREFIX
export PATH="$CONDA_PREFIX/bin:$PATH"
export PYTHONNOUSERSITE=1

# Packages such as GDAL and OpenJDK set their variables here.
for torchkiln_script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    if [ -f "$torchkiln_script" ]; then
        # shellcheck source=/dev/null
        . "$torchkiln_script" >/dev/null 2>&1
    fi
done
unset torchkiln_script
