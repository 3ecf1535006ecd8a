# shellcheck shell=bash disable=SC2016,SC2034,SC2154
# A job's first process in the image. It hands the batch shell's signals to the program, since Slurm can only signal
# all of a step's processes or none. All but the first function run under the image's own sh, so they keep to POSIX.

# Fills kiln_supervisor with the words that go before a command. $1 counts the signals that are not meant for it.
kiln_prepare_supervisor() {
    kiln_find_node_cache
    # Each start compares afresh, except under pyxis, where srun has made the mounts already.
    [[ ! $kiln_snapshot || $kiln_runtime == kiln_pyxis ]] || kiln_mount_snapshot
    kiln_supervisor=(sh -c "$(declare -f kiln_supervise kiln_processes kiln_handles kiln_relay_signals)
        $(declare -f kiln_start_watcher kiln_stop_watcher kiln_was_idle && kiln_watch_assignments)
        kiln_ranks=$kiln_ranks kiln_warn=$kiln_warn kiln_passed=${1:-0}"'
        kiln_supervise "$@"' torchkiln "$kiln_state" "$kiln_cache" "$kiln_snapshot")
}

kiln_supervise() {
    kiln_state=$1 kiln_cache=$2 kiln_snapshot=$3 kiln_signalled=
    shift 3
    trap kiln_signalled=1 HUP INT TERM USR1 USR2 # the runtime repeats signals that the program has had from Slurm
    : >"$kiln_state/started"
    ln -sn "$kiln_state/bin" "$kiln_cache/bin" 2>/dev/null # PATH cannot hold a project's path that has a colon
    kiln_relay_signals </dev/null >/dev/null 2>&1 &
    kiln_relay=$!
    kiln_start_watcher
    (
        # TORCHKILN_TASK marks the program's processes, and setproctitle is asked not to erase it.
        export PATH="$PATH:$kiln_cache/bin" TORCHKILN_TASK=$$. SPT_NOENV=1
        [ -z "$kiln_watcher" ] || export TORCHKILN_WATCH="$kiln_notes" TORCHKILN_PROBE="$kiln_watcher/_torchkiln_watch/probe.py"
        # Python takes one hook as it starts. The snapshot's goes on to run the watcher's.
        kiln_hook=$kiln_watcher
        [ -z "$kiln_snapshot" ] || kiln_hook=$kiln_snapshot/python
        if [ -n "$kiln_hook" ] && [ -n "$PYTHONNOUSERSITE" ]; then
            # The image uses no user's folder of Python's, so ours can take that place, whatever PYTHONPATH becomes.
            unset PYTHONNOUSERSITE
            export PYTHONUSERBASE="$kiln_hook"
        elif [ -n "$kiln_hook" ]; then
            export PYTHONPATH="$kiln_hook${PYTHONPATH:+:$PYTHONPATH}"
        fi
        exec "$@"
    )
    set -- $?
    [ ! -s "$kiln_state/signals" ] && ! kiln_was_idle || kiln_signalled=1
    # A shell or a launcher dies of a signal while its children are still saving, and the image ends with us.
    while [ -n "$kiln_signalled" ] && [ "$1" -gt 128 ] && [ -n "$(kiln_processes)" ]; do sleep 1; done
    kill -s ALRM "$kiln_relay" && wait "$kiln_relay" 2>/dev/null
    kiln_stop_watcher 2>/dev/null
    ! kiln_was_idle || set -- 143 # a program that saves and exits with 0 has still not finished
    [ -n "$kiln_signalled" ] && [ -n "$kiln_ranks" ] || return "$1"
    # srun and torchrun answer a failure by killing the other ranks, which may be saving too.
    [ "$1" = 0 ] || echo "$1" >"$kiln_state/code"
}

kiln_processes() { grep -lsF "TORCHKILN_TASK=$$." /proc/[0-9]*/environ | sed 's/[^0-9]//g'; }

# Says whether process $1 has a handler for signal $2. A data loader's worker is a mere fork, and has only inherited it.
# One that catches even SIGVTALRM (26) catches everything, as a shell with an EXIT trap does, only to die of it.
kiln_handles() {
    read -r stat <"/proc/$1/stat" || return
    # shellcheck disable=SC2086
    set -- "$(sed -n 's/^SigCgt:.*\(.\{8\}\)$/0x\1/p' "/proc/$1/status")" "$2" ${stat##*) }
    [ $((${1:-0} >> ($2 - 1) & 1)) = 1 ] && [ $(($1 >> 25 & 1)) = 0 ] && [ $(($9 & 64)) = 0 ]
}

# Gives the batch shell's signals to the processes that handle them, or to all if none does.
kiln_relay_signals() {
    trap ': >"$kiln_state/warned"' USR1
    trap : HUP TERM USR2
    trap exit ALRM
    age=0 told='' waited=0
    while :; do
        sleep 1 &
        wait $!
        age=$((age + 1))
        read -r signals <"$kiln_state/signals"
        # shellcheck disable=SC2086
        set -- $signals
        [ $# -gt "$kiln_passed" ] || continue
        shift "$kiln_passed"
        for pid in $(kiln_processes); do
            case "$told " in *" $pid "*) continue ;; esac
            kiln_handles "$pid" "$1" || continue
            [ "$1" != 10 ] || : >"$kiln_state/warned"
            : >"$kiln_state/handled-$kiln_passed"
            kill "-$1" "$pid"
            told="$told $pid"
        done
        # A program that is still starting has no handler yet.
        [ $age -gt 30 ] || { [ -z "$kiln_warn" ] && [ "$1" != 10 ] && [ "$1" != 12 ]; } || continue
        [ $((waited += 1)) -gt 2 ] || continue # another rank may be the only one with a handler
        [ -e "$kiln_state/handled-$kiln_passed" ] || for pid in $(kiln_processes); do kill "-$1" "$pid"; done
        kiln_passed=$((kiln_passed + 1)) told='' waited=0
    done
}
