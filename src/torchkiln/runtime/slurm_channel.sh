# shellcheck shell=bash disable=SC2016,SC2034,SC2154
# Lets a program in an image use the host's Slurm. A process on the host answers the calls of slurm_client.sh through a
# folder that only this user can enter, for as long as the program lasts. slurm_jobs.sh serves sbatch and srun.

kiln_slurm_commands='sacct sacctmgr sbatch scancel scontrol sinfo sprio squeue sreport srun sshare sstat'
kiln_channel_inside=/.torchkiln-slurm
# The shells and the supervisor set these, and each start of an image sets them anew.
kiln_own_variables='^(_|SHLVL|(OLD)?PWD|kiln_.*|KILN_.*|TORCHKILN_(TASK|WATCH|PROBE)|PYTHON(USERBASE|NOUSERSITE)|SPT_NOENV)$'
# These would lead the host's programs to the image's files, so a job gets them only once it is inside.
kiln_inner_variables='^(PATH|LD_[A-Z_]*|PYTHON(PATH|HOME)|BASH_ENV|ENV)$'

# Makes the channel and adds it to the mounts. It sets kiln_channel, unless this run is to have none.
kiln_open_channel() {
    local +x top name owner=$BASHPID
    kiln_channel=''
    # A job of a replay's would not see the replay's folders from outside, and so write its logs over the originals.
    [[ $kiln_prepare_jobs$kiln_state && ! $kiln_inner_workdir$kiln_dry_run && $kiln_runtime =~ apptainer|podman ]] || return 0
    type -P sbatch >/dev/null || return 0
    [[ ! $kiln_cache || -d $kiln_cache ]] || (umask 077 && mkdir -p "$kiln_cache")
    for top in "${kiln_cache:-/tmp}" /dev/shm "$HOME"; do # /tmp may forbid running programs
        kiln_channel=$(mktemp -d "$top/.torchkiln-slurm-$HOSTNAME-$owner.XXXXXX" 2>/dev/null) || continue
        declare -f kiln_call_slurm >"$kiln_channel/client"
        for name in $kiln_slurm_commands; do
            ! type -P "$name" >/dev/null || printf '#!/bin/sh\n. %s/client\nkiln_call_slurm %s %s "$@"\n' \
                "$kiln_channel_inside" "$kiln_channel_inside" "$name" >"$kiln_channel/$name"
        done
        chmod +x "$kiln_channel"/s* && [[ -x $kiln_channel/sbatch ]] && mkfifo "$kiln_channel/bell" && break
        rm -rf "$kiln_channel"
        kiln_channel=''
    done
    [[ $kiln_channel ]] || return 0
    kiln_serve "$owner" </dev/null &>/dev/null &
    kiln_mounts+=("$kiln_channel:$kiln_channel_inside:rw")
}

# Answers calls until the process $1 has ended.
kiln_serve() {
    local +x bell each
    set +eo pipefail
    trap '' HUP INT TERM USR1 USR2
    export -n KILN_ENV # its values come with each call, as the program has them by then
    for each in "${kiln_image%/*}"/builds/*; do # a rebuild replaces the short name
        [[ ! $each -ef $kiln_image ]] || kiln_image=$each
    done
    for each in "${kiln_channel%-*}"-*; do # a server that was killed has left its folder
        [[ ! -O $each || ! $each =~ -([0-9]+)\.[^.]*$ || -e /proc/${BASH_REMATCH[1]} ]] || rm -rf "$each"
    done
    exec {bell}<>"$kiln_channel/bell"
    while kill -0 "$1"; do
        for each in "$kiln_channel"/call.*/ready; do
            [[ -s $each ]] && : >"$each" && { kiln_answer "${each%/*}" & }
        done
        read -rt 0.1 -u "$bell"
    done
    # shellcheck disable=SC2046
    kill -s ALRM $(jobs -p)
    rm -rf "$kiln_channel"
}

# Runs the call in the folder $1, passes its signals on, and ends it if its caller is gone.
kiln_answer() {
    local +x command relay signal
    kiln_call=$1
    exec 8<"$kiln_call/signals" 9>"$kiln_call/replies"
    kiln_run_call >"$kiln_call/out" 2>"$kiln_call/err" 8<&- &
    command=$!
    trap 'kill "$command"' ALRM
    # A command in the background ignores SIGINT.
    { while read -r signal; do kill -s "${signal/INT/TERM}" "$command"; done; kill "$command"; } <&8 9>&- &
    relay=$!
    wait "$command"
    echo $? >&9
    kill -s KILL "$relay"
    read -r -u 8 || rm -rf "$kiln_call"
}

# Replaces this process with the command that the call asks for.
kiln_run_call() {
    local +x word
    trap - HUP TERM USR1 USR2
    {
        IFS= read -rd '' kiln_folder
        while IFS= read -rd '' word; do set -- "$@" "$word"; done
    } <"$kiln_call/words"
    kiln_find_on_the_host "$kiln_folder"
    [[ $1 =~ ^[a-z]+$ && " $kiln_slurm_commands " == *" $1 "* ]] ||
        kiln_fail 2 "$1 is not one of Slurm's commands" "only these reach the host: $kiln_slurm_commands"
    cd -- "$kiln_on_the_host" 2>/dev/null || [[ $1 != sbatch && $1 != srun ]] ||
        kiln_fail 2 "$1 cannot start in $kiln_folder, which exists only in the image" "call it from the project's folder"
    case "$*" in
    sbatch*) kiln_sbatch "${@:2}" ;;
    srun*) kiln_srun "${@:2}" ;;
    "scontrol requeue $kiln_id" | "scontrol requeue $SLURM_JOB_ID") [[ ! $kiln_state ]] || kiln_requeue_on_request ;;
    scontrol | sacctmgr | "sacctmgr "[acdm]* | "scancel -i"* | "scancel "*--interactive*) kiln_take_input ;;
    esac
    kiln_hand_over "$@"
}

# Takes the caller's standard input. It is asked for only where it is read, or a loop would lose its lines to squeue.
kiln_take_input() {
    echo input >&9
    exec <"$kiln_call/in"
}

# Sets kiln_on_the_host to the host's path for the path $1 in the image.
kiln_find_on_the_host() {
    local +x entry longest='' parts='^(.*):([^:]+):r[ow]$'
    kiln_on_the_host=$1
    for entry in "${kiln_mounts[@]}" "${kiln_binds[@]}"; do
        [[ $entry =~ $parts && $1/ == "${BASH_REMATCH[2]}"/* && ${#BASH_REMATCH[2]} -ge ${#longest} ]] || continue
        longest=${BASH_REMATCH[2]} kiln_on_the_host=${BASH_REMATCH[1]}${1#"${BASH_REMATCH[2]}"}
    done
}

# Replaces this process with the host's command. It has the host's variables, with what has changed inside the image.
kiln_hand_over() {
    local +x pair name inner='' program
    local -A at_the_start=()
    program=$(type -P "$1")
    while IFS= read -rd '' pair; do at_the_start[.${pair%%=*}]=$pair; done <"$kiln_channel/variables"
    while IFS= read -rd '' pair; do
        name=${pair%%=*}
        if [[ ${at_the_start[.$name]} == "$pair" || $name =~ $kiln_own_variables ]]; then
            :
        elif [[ $name =~ $kiln_inner_variables ]]; then
            inner+="export '${pair//\'/\'\\\'\'}'"$'\n'
        else
            declare -gx -- "$pair" 2>/dev/null
        fi
        at_the_start[.$name]=''
    done <"$kiln_call/variables"
    for pair in "${at_the_start[@]}"; do # Snakemake removes every SLURM_ variable, and the host's commands need one
        name=${pair%%=*}
        [[ ! $name || $name == SLURM_CONF || $name =~ $kiln_own_variables|$kiln_inner_variables ]] || declare -g +x -- "$name" 2>/dev/null
    done
    [[ ! $inner ]] || { KILN_ENV=$(printf %s "$inner" | od -An -vto1 | tr -d '\n') && export KILN_ENV; }
    exec -a "$1" "$program" "${@:2}" 9>&-
}
