# shellcheck shell=bash disable=SC2034,SC2154
# Copying a job's packs to each node's own disk. It reads kiln_data, and kiln_stage, which is set by --stage.

# Points kiln_data at the node's copies. The node's first task makes them, and its other tasks wait for that.
kiln_stage_data() {
    local +x n own=$SLURMD_NODENAME-$kiln_restarts.$SLURM_STEP_ID
    kiln_find_node_cache
    ((SLURM_LOCALID)) || { kiln_copy_data "$kiln_cache/data-$own" && : >"$kiln_state/staged-$own"; } || exit
    until [[ -e $kiln_state/staged-$own ]]; do sleep 0.2; done
    kiln_shared_data=("${kiln_data[@]}") # for a job or a task that the program starts on another node
    for n in "${!kiln_data[@]}"; do kiln_data[n]=$kiln_cache/data-$own/$n.sqfs; done
}

# Copies the packs into the folder $1, if they fit.
kiln_copy_data() {
    local +x n size free megabytes=0 start=$SECONDS disk=${kiln_cache%/*}
    local +x hint="submit it without --stage, or name a larger disk as local_dir in the site's profile"
    kiln_require_data
    for n in "${!kiln_data[@]}"; do
        size=$(stat -Lc %s -- "${kiln_data[n]}") megabytes=$((megabytes + (size + 999999) / 1000000))
    done
    (umask 077 && mkdir -p "$1") || kiln_fail 4 "$disk on $SLURMD_NODENAME cannot be written to" "$hint"
    kiln_remove_at_the_end "$1"
    free=$(($(stat -fc '%a * %S' "$1") / 1000000))
    ((megabytes <= free)) ||
        kiln_fail 4 "the data takes $megabytes MB, and $disk on $SLURMD_NODENAME has $free MB free" "$hint"
    for n in "${!kiln_data[@]}"; do
        cp -- "${kiln_data[n]}" "$1/$n.sqfs" || kiln_fail 4 "${kiln_data[n]} could not be copied to $disk" "$hint"
    done
    echo "staged $megabytes MB of data in $disk on $SLURMD_NODENAME, in $((SECONDS - start)) s" >&2
}

# Removes the folder $1 when Slurm stops the job, after which no step could. A pack that is mounted stays readable.
kiln_remove_at_the_end() {
    (
        (
            set +e
            trap '' HUP INT USR1 USR2
            trap 'rm -rf "$1"; exit' TERM
            while kill -0 $$; do sleep 1; done
            ! kiln_is_running || sleep 3 # the node's other tasks may not have mounted it yet
            rm -rf "$1"
        ) &
    ) </dev/null &>/dev/null
}
