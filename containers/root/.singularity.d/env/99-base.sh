# shellcheck shell=sh
# --nv and --rocm bind the host's driver libraries here. The runtime applies --env after a file of this name.
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"
