# shellcheck shell=bash disable=SC2016,SC2154
# The life of a Slurm job: its signals, its steps, its requeues and its ending. It reads these variables too:
#
#   kiln_name, kiln_logs, kiln_origin   The job's name, the folder of its log, and what the log says that it runs.
#   kiln_work                           The function of work.sh that does the work.
#   kiln_nodes, kiln_gpus, kiln_ranks   The nodes, the GPUs on each, and whether the tasks must find each other.
#   kiln_step_options                   The options that give a step one task on each node, with all of its resources.
#   kiln_warn, kiln_requeues            The seconds of --warn, and the most requeues. Each is unset if not asked for.
#   kiln_images, kiln_tags              All of the job's images, if it has more than one.
#   kiln_doctor                         The device that the doctor checks in each image before the work starts.
#   kiln_snapshot                       The folder with the code as it was at submission.
#   kiln_master_suffix                  What the site adds to a node's name for its fast network.
#
# The batch shell talks to its tasks through files in $kiln_state, where `torchkiln jobs` also reads the ending.

# A signal that comes while the login profile is read is kept for later.
for kiln_signal in HUP INT TERM USR1 USR2; do
    # shellcheck disable=SC2064
    trap "kiln_early_signals+=($kiln_signal)" "$kiln_signal"
done

# Runs the job. The arguments are its command, or the lines of a sweep, or the benchmark's options.
kiln_job() {
    local +x signal
    kiln_id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
    kiln_state=$kiln_logs/.jobs/$kiln_name-$kiln_id kiln_restarts=${SLURM_RESTART_COUNT:-0}
    ((kiln_restarts)) || rm -rf "$kiln_state"
    mkdir -p "$kiln_state/bin"
    rm -f "$kiln_state"/{started,warned,code,requeue} "$kiln_state"/handled-*
    : >"$kiln_state/signals"
    echo RUNNING >"$kiln_state/ending"
    kiln_begin_watching
    [[ ! $kiln_origin ]] || echo "job $kiln_id starts run $((kiln_restarts + 1)) with $kiln_origin$(kiln_code_as_found)" >&2
    for signal in HUP INT TERM USR1 USR2; do
        # shellcheck disable=SC2064
        trap "kiln_pass_on $signal" "$signal"
    done
    kiln_listen_for_requeue
    trap kiln_finish EXIT
    for signal in "${kiln_early_signals[@]}"; do kiln_pass_on "$signal"; done
    # Slurm must not requeue the last run either. It can be slow to answer, so it is asked only after the traps are set.
    [[ ! $kiln_requeues ]] || ((kiln_restarts < kiln_requeues)) || scontrol update JobId="$kiln_id" Requeue=0

    kiln_record_job
    kiln_prepare
    [[ ! $kiln_snapshot || -d $kiln_snapshot ]] || kiln_fail 2 "the snapshot $kiln_snapshot is gone" "submit the job again"
    [[ ${kiln_images[*]} ]] || kiln_images=("$kiln_image") kiln_tags=("$kiln_tag")
    # pyxis unpacks the image for each step, so there the doctor runs in the work's step.
    [[ ! ${kiln_doctor[*]} || $kiln_runtime == kiln_pyxis ]] || kiln_step kiln_check_node --kill-on-bad-exit=0
    [[ ! $kiln_ranks ]] || kiln_find_master
    [[ ! $kiln_snapshot || $kiln_runtime != kiln_pyxis ]] || kiln_mount_snapshot
    "$kiln_work" "$@"
}

# Prints the commit that a job with no snapshot finds at the start of this run.
kiln_code_as_found() {
    local +x commit
    [[ ! $kiln_snapshot ]] && commit=$(git -C "${kiln_workdir:-.}" rev-parse --short=12 HEAD 2>/dev/null) || return 0
    printf ', and finds the code at commit %s' "$commit"
    git -C "${kiln_workdir:-.}" --no-optional-locks diff --quiet HEAD || printf ' with changes'
}

# Runs the code in $1 once on each node, where it has this library. Further arguments are options for srun.
kiln_step() {
    local +x code disk options=("${kiln_step_options[@]}" --export=ALL --wait=0 --kill-on-bad-exit=1)
    if [[ $kiln_runtime == kiln_pyxis && $1 != kiln_remove_node_cache ]]; then
        kiln_find_node_cache
        disk=${kiln_cache%/*} kiln_cache='' # each node makes its own cache in that folder
        kiln_find_volumes ,: /tmp "$HOME" "$PWD" "$disk"
        options+=(--container-image="$kiln_image" --container-workdir="$PWD" "${kiln_options[@]}")
        options+=(--container-mounts="$(IFS=, && echo "${kiln_volumes[*]}")")
        if [[ $kiln_gpu == nvidia && ! $kiln_gpus ]]; then
            export NVIDIA_VISIBLE_DEVICES=void # enroot would look for a driver
            options+=(--container-env=NVIDIA_VISIBLE_DEVICES)
        fi
    fi
    while kiln_is_running; do
        # shellcheck disable=SC2046
        srun "${options[@]}" "${@:2}" bash -c "$(declare -p "${!kiln_@}"; declare -f $(compgen -A function kiln_))
            set -e; $1" &
        kiln_wait_for $! && return || code=$?
        # SIGUSR1 and SIGUSR2 are meant for the program. A step that dies of one before that has started runs again.
        [[ ($code == 138 || $code == 140) && ! -e $kiln_state/started ]] || return "$code"
        [[ -s $kiln_state/signals ]] || printf '%s ' $((code - 128)) >"$kiln_state/signals"
    done
    return 143
}

# Waits for process $1 and returns its exit code. Unlike a plain wait, it goes on after a signal.
kiln_wait_for() {
    while kill -0 "$1" 2>/dev/null; do wait "$1" || true; done
    wait "$1"
}

# Runs the doctor in each image, so that a bad node fails in seconds.
kiln_check_node() {
    local +x n
    for n in "${!kiln_doctor[@]}"; do
        (kiln_use_image "$n" && kiln_exec torchkiln-doctor --device "${kiln_doctor[n]}")
    done
}

kiln_use_image() { kiln_image=${kiln_images[$1]} kiln_tag=${kiln_tags[$1]}; }

# Tells the ranks where to meet. Slurm knows that node's address even where its name does not resolve.
kiln_find_master() {
    MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    # Task 0 need not be on the first node, so a step with the work's layout says where it is.
    # torchrun and the benchmark rank by SLURM_NODEID, which does follow the list.
    if [[ $kiln_work == kiln_command || $kiln_work == kiln_line ]] && ((kiln_nodes > 1)); then
        MASTER_ADDR=$(srun "${kiln_step_options[@]}" "${kiln_work_options[@]}" --mpi=none \
            /bin/sh -c '[ "$SLURM_PROCID" != 0 ] || echo "master $SLURMD_NODENAME"' </dev/null | sed -n 's/.*master //p')
    fi
    MASTER_ADDR+=$kiln_master_suffix
    [[ $kiln_master_suffix ]] || MASTER_ADDR=$(scontrol show node "$MASTER_ADDR" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
}

kiln_remove_node_cache() {
    kiln_find_node_cache
    rm -rf "$kiln_cache"
}

kiln_is_running() { [[ $(<"$kiln_state/ending") == RUNNING ]]; }

kiln_may_go_on() { [[ $kiln_requeues && $(<"$kiln_state/ending") =~ TIMEOUT|PREEMPTED ]]; }

# Leaves a signal that only the batch shell got for each task to pick up.
kiln_pass_on() {
    [[ $1 != TERM ]] || kiln_ask_slurm TERM # this cannot wait for the program, since SIGKILL may come first
    if [[ ! $kiln_timer ]] && kiln_may_go_on; then
        kiln_requeue_in_time &
        kiln_timer=$!
    fi
    ! kiln_is_running || printf '%s ' "$(kill -l "$1")" >>"$kiln_state/signals"
}

# Records the reason if Slurm is stopping the job.
kiln_ask_slurm() {
    local +x state
    kiln_is_running || return 0
    case $(scontrol --oneliner show job "$kiln_id") in
    *" Reason=TimeLimit "* | *" JobState=TIMEOUT "*) state=TIMEOUT ;;
    *" PreemptTime="[0-9]* | *" JobState=PREEMPTED "*) state=PREEMPTED ;;
    *" JobState=RUNNING "*) return 0 ;;
    *" JobState="*) state=CANCELLED ;;
    *) [[ $1 == TERM ]] && state=UNKNOWN || return 0 ;;
    esac
    echo "$state" >"$kiln_state/ending"
}

kiln_requeue() {
    local +x before
    if [[ $kiln_requeues ]] && ((kiln_restarts >= kiln_requeues)); then
        echo "job $kiln_id has no requeue left"
        return
    fi
    before=$(<"$kiln_state/ending")
    echo REQUEUED >"$kiln_state/ending"
    echo "job $kiln_id goes back in the queue"
    scontrol requeue "$kiln_id" || echo "$before" >"$kiln_state/ending"
}

# Requeues the job just before Slurm's SIGKILL. It waits so long because a requeue signals the program again.
kiln_requeue_in_time() {
    local +x grace
    grace=$(scontrol show config | sed -n 's/^KillWait *= *\([0-9]*\).*/\1/p')
    sleep $((grace > 8 ? grace - 8 : 0)) &
    wait $!
    trap '' TERM
    kiln_requeue
}

# Waits for the program's `scontrol requeue`, as Lightning calls it. A stand-in serves where there is no channel to Slurm.
kiln_listen_for_requeue() {
    printf '%s\n' '#!/bin/sh' '[ "$1" = requeue ] || { echo "scontrol: only requeue works in an image" >&2; exit 1; }' \
        ': >"${0%/*}/../requeue"' >"$kiln_state/bin/scontrol"
    chmod +x "$kiln_state/bin/scontrol"
    (
        trap : HUP USR1 USR2
        until [[ -e $kiln_state/requeue ]]; do
            kill -0 $$ || exit
            sleep 1 &>/dev/null & # it must not hold the log open
            wait $!
        done
        rm "$kiln_state/requeue"
        trap '' TERM
        kiln_ask_slurm
        ! kiln_is_running || kiln_requeue
    ) &
    kiln_listener=$!
}

# Says whether a run that ended with exit code $1 has stopped for the time limit. Exit code 0 always means finished.
kiln_stopped_for_the_limit() { [[ $1 == 138 || ($1 != 0 && -e $kiln_state/warned) ]]; }

# Tidies up, requeues the job if it is to go on, and records how it ended.
kiln_finish() {
    local +x code=$? ending helper
    set +e
    for helper in "$kiln_listener" ${kiln_timer:+"$kiln_timer"}; do kill "$helper" && wait "$helper"; done 2>/dev/null
    [[ $code != 0 || ! -s $kiln_state/code ]] || code=$(<"$kiln_state/code")
    kiln_ask_slurm
    ((kiln_nodes == 1)) || kiln_step kiln_remove_node_cache --kill-on-bad-exit=0
    kiln_remove_node_cache
    if [[ ! $kiln_requeues ]]; then
        [[ ! -e $kiln_state/requeue ]] || ! kiln_is_running || kiln_requeue
    elif kiln_is_running && { [[ -e $kiln_state/requeue ]] || kiln_stopped_for_the_limit "$code"; }; then
        echo TIMEOUT >"$kiln_state/ending"
    fi
    ! kiln_may_go_on || kiln_requeue
    if kiln_is_running; then
        if ((code)); then ending=FAILED; else ending=COMPLETED; fi
        echo "$ending $code" >"$kiln_state/ending"
        echo "job $kiln_id ended with exit code $code"
        kiln_give_verdict
        kiln_record_job_end "$ending" "$code"
        exit "$code"
    fi
    ending=$(<"$kiln_state/ending")
    echo "job $kiln_id was stopped: $ending"
    kiln_give_verdict
    [[ $ending == REQUEUED ]] || kiln_record_job_end "$ending"
    [[ $ending == TIMEOUT ]] && exit 124 || exit 143
}
