# shellcheck shell=bash disable=SC2016,SC2030,SC2031,SC2034,SC2154
# sbatch and srun as a program in an image gets them: what they start runs in that image too. It reads:
#
#   kiln_prepare_jobs   Outside a job, the command that takes a snapshot and prints the first lines of a job's script.
#   kiln_caller         What that command must know of this run, as JSON.

# The options that take no value as a word of their own. Every other option does.
kiln_switches='contiguous exclusive help hold no-kill overcommit oversubscribe propagate quiet spread-job test-only usage use-min-nodes verbose version x11 nice reboot'
kiln_sbatch_switches='get-user-env ignore-pbs no-requeue parsable requeue wait'
kiln_srun_switches='bcast compress disable-status exact immediate interactive kill-on-bad-exit label multi-prog no-allocate overlap preserve-env pty quit-on-interrupt send-libs unbuffered whole'
# These describe the job that we run in, and would mislead one that is submitted from it. cluster/slurm.py reads them too.
kiln_of_a_job='^(SLURMD?_|SRUN_(DEBUG|CPUS_PER_TASK)|PMIX?_|TORCHELASTIC_|KILN_)|^((APPTAINER|SINGULARITY)ENV_)?(CUDA|ROCR|HIP)_VISIBLE_DEVICES$|^(GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE))$'
kiln_of_the_user='^(SLURM_(CONF|JWT|CLUSTERS$|TIME_FORMAT|MPI_TYPE|EXIT_)|PMIX_MCA)'

# Sorts the arguments after $2 into kiln_flags and kiln_operands. $1 has the short switches, and $2 the long ones.
kiln_split_arguments() {
    local +x with_a_value="^-[$1]*([A-Za-z])\$" short=$1 long=" $kiln_switches $2"
    shift 2
    kiln_flags=()
    while [[ $1 == -?* && $1 != -- ]]; do
        if [[ $1 == --* && $1 != *=* && $long != *" ${1#--}"* ]] || [[ $1 =~ $with_a_value && $short != *"${BASH_REMATCH[1]}"* ]]; then
            (($# > 1)) || break
            kiln_flags+=("$1") && shift
        fi
        kiln_flags+=("$1") && shift
    done
    [[ $1 != -- ]] || shift
    kiln_operands=("$@")
}

# Prints bash that gives another process this library and the description of this run.
kiln_print_library() {
    (
        [[ ! $kiln_stage ]] || kiln_data=("${kiln_shared_data[@]}")
        unset kiln_stage kiln_argv kiln_supervisor kiln_flags kiln_operands kiln_env_file kiln_readings kiln_channel
        # shellcheck disable=SC2046
        declare -p "${!kiln_@}" && declare -f $(compgen -A function kiln_)
    )
}

# Replaces this process with an srun whose tasks start the image. It returns if there is no task, as with --help.
kiln_srun() {
    local +x task='kiln_exec "$@"'
    kiln_split_arguments EhHIkKlOQsuvVXZ "$kiln_srun_switches" "$@"
    [[ ${#kiln_operands[@]} != 0 && ${kiln_operands[0]} != -* ]] || return 0
    [[ " ${kiln_flags[*]} " != *" --"@(multi-prog|pty|bcast)[\ =]* && " ${kiln_operands[*]} " != *" : "* ]] ||
        kiln_fail 2 "srun inside an image has no --pty, --bcast, --multi-prog or ':'" "for a terminal on a node, use torchkiln shell"
    # The batch shell's signals are for the script, so the task's supervisor is told to pass over any number of them.
    [[ ! $kiln_state ]] || task='kiln_ranks=; kiln_watch_gpus; kiln_prepare_supervisor 1000000; kiln_exec "${kiln_supervisor[@]}" "$@"'
    kiln_take_input
    kiln_hand_over srun "${kiln_flags[@]}" /bin/bash -c "$(kiln_print_library)
        kiln_workdir=; set -e; $task" "${kiln_operands[0]##*/}" "${kiln_operands[@]}"
}

# Replaces this process with an sbatch whose job starts the image. It returns if there is no script to submit.
kiln_sbatch() {
    local +x n name=sbatch script=$kiln_call/script flags=()
    kiln_split_arguments hHkOQsvVW "$kiln_sbatch_switches" "$@"
    [[ " ${kiln_flags[*]} " != *" "@(-h|--help|--usage|-V|--version)" "* && ${kiln_operands[0]} != -?* ]] || return 0
    for ((n = 0; n < ${#kiln_flags[@]}; n++)); do
        case ${kiln_flags[n]} in
        --wrap=*) name=wrap && printf '#!/bin/sh\n%s\n' "${kiln_flags[n]#*=}" >"$script" ;;
        --wrap) name=wrap && printf '#!/bin/sh\n%s\n' "${kiln_flags[++n]}" >"$script" ;;
        *) flags+=("${kiln_flags[n]}") ;;
        esac
    done
    if [[ $name == wrap ]]; then
        ((${#kiln_operands[@]} == 0)) || return 0 # sbatch refuses that
    elif ((${#kiln_operands[@]} == 0)); then
        kiln_take_input && cat >"$script"
    else
        name=${kiln_operands[0]##*/}
        [[ ${kiln_operands[0]} == /* ]] || kiln_operands[0]=$kiln_folder/${kiln_operands[0]#./}
        kiln_find_on_the_host "${kiln_operands[0]}" # in a job, that may be the snapshot's copy
        [[ -r $kiln_on_the_host ]] || return 0
        cat -- "$kiln_on_the_host" >"$script"
    fi
    if [[ $(head -c 2 "$script") != '#!' ]] || grep -q "$(printf '\r')\$" "$script"; then
        kiln_hand_over sbatch "${flags[@]}" <"$script" # which refuses it in its own words
    fi
    kiln_find_prelude
    mkdir "$kiln_call/job" # the file's name is the job's, unless an option gives another
    kiln_print_batch_script "$name" >"$kiln_call/job/$name"
    exec > >(kiln_note_the_job "$@" 9>&-)
    for n in ${SLURM_JOB_ID:+$(compgen -e)}; do
        [[ $n =~ $kiln_of_the_user || ! ($n =~ $kiln_of_a_job || ($n =~ $kiln_path_variables && ${!n} == *$SLURM_JOB_ID*)) ]] ||
            declare -g +x "$n"
    done
    kiln_hand_over sbatch "${flags[@]}" "$kiln_call/job/$name" "${kiln_operands[@]:1}"
}

# Sets kiln_prelude to the lines that describe a job in this image. Outside a job, it also sets kiln_logs and kiln_snapshot.
kiln_find_prelude() {
    local +x kept=$kiln_channel/prelude
    if [[ $kiln_state ]]; then # this job's modules are loaded, and the new one gets their PATH
        kiln_prelude=$(kiln_modules=() kiln_watcher=${kiln_watcher##*/} && kiln_print_library && declare -p PATH)
        return
    fi
    # torchkiln is slow to start, so its answer serves until the code changes.
    if ! { eval "$(sed 1q "$kept")" && [[ -d $kiln_snapshot ]] && (cd "$kiln_snapshot/project" &&
        sha256sum --check --status --ignore-missing "$kiln_snapshot/SHA256SUMS"); } 2>/dev/null; then
        [[ -x $kiln_prepare_jobs ]] || kiln_fail 3 "sbatch needs $kiln_prepare_jobs, which $HOSTNAME lacks" \
            "install torchkiln on a shared disk; for a wrapper or a kernel, repeat the command that wrote it"
        KILN_ENV=$KILN_ENV "${kiln_prepare_jobs[@]}" "$kiln_image" "$kiln_caller" </dev/null >"$kiln_call/prelude" &&
            mv -f "$kiln_call/prelude" "$kept" || exit
    fi
    kiln_prelude=$(<"$kept")
    eval "${kiln_prelude%%$'\n'*}"
    kiln_prelude+=$'\n'"kiln_mounts+=($(printf '%q ' "${kiln_mounts[@]}"))"
}

# Prints a batch script with the directives of the caller's, which runs that one, named $1, in the image.
kiln_print_batch_script() {
    local +x text
    IFS= read -rd '' text <"$kiln_call/script"
    echo '#!/bin/bash'
    sed -n '1d; /^[[:space:]]*[^#[:space:]]/q; p' "$kiln_call/script"
    printf '\n%s\nkiln_submitted_job %q %q "$@"\n' "$kiln_prelude" "$1" "$text"
}

# Passes on what sbatch prints, and leaves a note of the job for `torchkiln jobs`. cluster/notes.py reads that.
kiln_note_the_job() {
    local +x line id cluster said='^(Submitted batch job )?([0-9]+)((;| on cluster )([A-Za-z0-9_.-]+))?$'
    unset "${!SQUEUE_@}"
    while IFS= read -r line; do
        [[ ! $line =~ $said ]] || (
            id=${BASH_REMATCH[2]} cluster=${BASH_REMATCH[5]}
            umask 077
            cat "$kiln_call/script" >"$kiln_logs/sbatch-$id.sh"
            printf '%s\0' 1 "$id" "$cluster" "$(date +%s)" "$kiln_image" "$kiln_snapshot" \
                "$(squeue ${cluster:+"--clusters=$cluster"} --noheader --array --states=all --jobs="$id" --format='%K|%j')" \
                "$@" >"$kiln_logs/.jobs/.$id.part"
            mv -f "$kiln_logs/.jobs/.$id.part" "$kiln_logs/.jobs/$id${cluster:+.$cluster}.note"
        ) 2>/dev/null
        printf '%s\n' "$line"
    done
}
