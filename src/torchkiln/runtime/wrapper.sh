# shellcheck shell=bash disable=SC2016,SC2154
# Starts one of an image's programs for its wrapper. Besides those of start.sh, it reads these variables:
#
#   kiln_wrappers, kiln_name   The folder that holds the wrappers, and the name of their image.

# Runs the program named $1, whose wrapper was called by the path $2, with the other arguments.
kiln_wrapper() {
    local +x manifest=/opt/env/share/torchkiln/manifest.json editor=()
    [[ $2 == /* ]] || set -- "$1" "$PWD/$2" "${@:3}"
    set -- "$kiln_wrappers" "$@"
    # A subprocess calls the wrapper from inside, and containers do not nest.
    if [[ $kiln_runtime != kiln_plain_environment && -d /.singularity.d && -e $manifest ]]; then
        [[ $(<"$manifest") == *"\"name\": \"$kiln_name\""* ]] ||
            kiln_fail 2 "$3 cannot start its image from inside another one" "call it from the host"
        [[ ! $kiln_project ]] || export TORCHKILN_PROJECT=$kiln_project # the caller may have cleared its variables
        CONDA_PREFIX=/opt/env kiln_start_program "$@"
    fi
    # Likewise, a subprocess in a plain environment keeps the build that its program started with.
    if [[ ${CONDA_PREFIX%/*} -ef ${kiln_image%/*}/builds && ${CONDA_PREFIX##*/} == "$kiln_name"-????????????.env ]]; then
        [[ $kiln_runtime != kiln_plain_environment ]] || kiln_start_program "$@"
    fi
    kiln_require_current_image
    # The runtime's own helpers must not be wrappers.
    PATH=:$PATH:
    PATH=${PATH//":$kiln_wrappers:"/:} PATH=${PATH#:} PATH=${PATH%:}
    # The image drops PYTHONPATH, but an editor reaches its test runner and its debugger through it.
    [[ ! $PYTHONPATH =~ ms-python\.|/helpers/(pydev|pycharm) ]] || editor=(env "PYTHONPATH=$PYTHONPATH")
    kiln_run "${editor[@]}" bash --norc -c "$(declare -f kiln_start_program)"'; kiln_start_program "$@"' bash "$@"
}

# Starts the program, in the image. Python is told that it is the wrapper, so that sys.executable also works outside.
kiln_start_program() {
    local +x wrappers=$1 program=$CONDA_PREFIX/bin/$2 called=$3 first
    shift 3
    [[ ! $program =~ /python[0-9.]*$ ]] || exec -a "$called" "$program" "$@"
    IFS= read -r -n 200 first <"$program"
    [[ ! $first =~ ^#!/opt/env/bin/python[0-9.]*$ ]] || exec -a "$wrappers/python" "$CONDA_PREFIX/bin/python" "$program" "$@"
    exec "$program" "$@"
}
