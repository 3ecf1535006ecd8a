# shellcheck shell=bash disable=SC2016,SC2034,SC2154
# Watching a job. The watcher is Python, and lies beside this library. Nothing here may fail the job. It reads:
#
#   kiln_watch     NAME=VALUE for each of the watcher's settings. It is unset under --no-watch.
#   kiln_watcher   The name of the watcher's folder.

# Notes which run this is, and clears away the samples of the last one.
kiln_begin_watching() {
    rm -rf "$kiln_state/watch"
    echo "$kiln_restarts" >"$kiln_state/run"
    kiln_watcher=$kiln_logs/.jobs/lib/$kiln_watcher kiln_log=$kiln_logs/$kiln_name-$kiln_id.log
    [[ ${kiln_watch[*]} && -d $kiln_watcher ]] && mkdir "$kiln_state/watch" || kiln_watcher=''
    [[ ! $kiln_watcher ]] || kiln_mounts+=("$kiln_watcher::ro") # pip would install there
}

# Prints the GPUs' use, power and memory, as the vendor's tool gives them. watch/smi.py reads that.
kiln_read_gpus() {
    nvidia-smi --query-gpu=index,utilization.gpu,uuid,power.draw,power.limit,memory.used,memory.total \
        --format=csv,noheader,nounits && return
    if amd-smi metric --usage --power --mem-usage --csv; then
        printf '\n%s\n' "${kiln_power_limits=$(amd-smi static --limit --csv)}"
    else
        rocm-smi --showuse --showpower --showmaxpower --showmeminfo vram --csv
    fi
}

# Keeps the latest reading of the node's GPUs in a file, while this task lasts. AMD's tools do not work in an image.
kiln_watch_gpus() {
    [[ $kiln_watcher && $kiln_gpus ]] && ((!SLURM_LOCALID)) || return 0
    kiln_find_node_cache
    kiln_readings=$kiln_cache/gpus-$$
    (
        set +e
        trap '' HUP INT USR1 USR2
        umask 077 && mkdir -p "$kiln_cache"
        for ((n = 0; ; n++)); do
            kill -0 $$ && : >"$kiln_readings.part" || exit
            kiln_read_gpus >"$kiln_readings.part"
            mv -f "$kiln_readings.part" "$kiln_readings"
            sleep $((n < 60 ? 2 : 10))
        done &
    ) </dev/null &>/dev/null || true
}

# Prints the assignments from which the supervisor starts the watcher. A line of a sweep is watched by itself.
kiln_watch_assignments() {
    local +x word mask='' folder=$kiln_state/watch${kiln_sweep_line:+/$kiln_sweep_line} log=$kiln_log
    [[ $kiln_watcher ]] || return 0
    [[ ! $kiln_sweep_line ]] || log=$kiln_lines/$kiln_sweep_line.log
    [[ ! $kiln_gpus ]] || mask=${ROCR_VISIBLE_DEVICES:-$CUDA_VISIBLE_DEVICES}
    [[ ! $kiln_sweep_line || $kiln_gpu == amd || ! $kiln_gpus ]] || mask=$CUDA_VISIBLE_DEVICES
    for word in "watcher=$kiln_watcher" "samples=$folder" "log=$log" "readings=$kiln_readings" "node=$SLURMD_NODENAME" \
        "settings=${kiln_watch[*]} cores=$SLURM_CPUS_ON_NODE mask=${mask// /} allotted=$SLURM_STEP_GPUS"; do
        log=${word#*=}
        printf "kiln_%s='%s'\n" "${word%%=*}" "${log//\'/\'\\\'\'}"
    done
}

# The next three run in the supervisor, and so keep to POSIX.

kiln_start_watcher() {
    kiln_notes=$kiln_cache/notes-$kiln_node-${SLURM_PROCID:-0}-${LOCAL_RANK:-0}-${kiln_samples##*/}-$$
    if [ -z "$kiln_watcher" ] || ! mkdir -p "$kiln_notes" "$kiln_samples" 2>/dev/null; then
        kiln_watcher=
        return
    fi
    [ "${LOCAL_RANK:-0}" = 0 ] || kiln_readings=
    (
        trap '' HUP INT TERM USR1 USR2
        # shellcheck disable=SC2086
        exec python3 -I -S -B "$kiln_watcher" watch "$kiln_samples/${kiln_notes##*/notes-}.json" "$kiln_notes" "$kiln_log" \
            supervisor=$$ relay="$kiln_relay" node="$kiln_node" readings="$kiln_readings" $kiln_settings
    ) </dev/null >/dev/null 2>&1 &
    kiln_watching=$!
}

# Gives the watcher a moment for its last sample.
kiln_stop_watcher() {
    [ -n "$kiln_watcher" ] || return 0
    kiln_moments=0
    kill -s ALRM "$kiln_watching"
    while kill -0 "$kiln_watching"; do
        [ $((kiln_moments += 1)) -lt 100 ] || { kill -s KILL "$kiln_watching"; break; }
        sleep 0.03
    done
    rm -rf "$kiln_notes"
}

# Says whether --stop-if-idle has ended the program.
kiln_was_idle() { [ -n "$kiln_watcher" ] && [ -e "$kiln_samples/stopped" ]; }

# Ends the log with the verdict. pyxis can start no image once Slurm stops the job, so there the node's Python serves.
kiln_give_verdict() {
    [[ $kiln_watcher && -e $kiln_state/started ]] || return 0
    set -- python3 -I -S -B "$kiln_watcher" conclude "$kiln_id" "$kiln_state" "$kiln_log" "${kiln_watch[@]}"
    (
        trap '' HUP INT TERM USR1 USR2
        kiln_local_dir='' kiln_cache='' # the node's cache has been removed
        [[ $kiln_runtime != kiln_pyxis ]] && (kiln_exec "$@") || "$@"
    ) </dev/null 2>/dev/null || true
}
