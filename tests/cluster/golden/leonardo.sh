#!/bin/bash
#SBATCH --job-name=cu126
#SBATCH --open-mode=append
#SBATCH --partition=boost_usr_prod
#SBATCH --account=a
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --time=24:00:00
#SBATCH --array=0-1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --chdir=/project
#SBATCH --output=/project/logs/cu126-%A_%a.log
# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.
# shellcheck disable=SC2016,SC2317  # the commands' own quoting; functions that only srun calls

KILN_JOB=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
KILN_RESTARTS=${SLURM_RESTART_COUNT:-0} KILN_TIMER=
# Through this folder the script talks to its tasks, and tells `torchkiln jobs` how the job ended.
export KILN_STATE=/project/logs/.jobs/cu126-$KILN_JOB
((KILN_RESTARTS)) || rm -rf "$KILN_STATE"
mkdir -p "$KILN_STATE/helpers" "$KILN_STATE/bin"
rm -f "$KILN_STATE"/{warned,code,requeue} "$KILN_STATE"/handled-*
: >"$KILN_STATE/signals"
echo RUNNING >"$KILN_STATE/ending"
echo "job $KILN_JOB starts run $((KILN_RESTARTS + 1)) with "cu126-0.sif >&2

is_running() { [[ $(<"$KILN_STATE/ending") == RUNNING ]]; }

requeue() {
    local before
    ((KILN_RESTARTS < 3)) || { echo "job $KILN_JOB has no requeue left"; return; }
    before=$(<"$KILN_STATE/ending")
    echo REQUEUED >"$KILN_STATE/ending"
    echo "job $KILN_JOB goes back in the queue"
    scontrol requeue "$KILN_JOB" || echo "$before" >"$KILN_STATE/ending"
}

# Records it if Slurm is stopping the job.
ask_slurm() {
    local state
    is_running || return 0
    case $(scontrol --oneliner show job "$KILN_JOB") in
    *" Reason=TimeLimit "* | *" JobState=TIMEOUT "*) state=TIMEOUT ;;
    *" PreemptTime="[0-9]* | *" JobState=PREEMPTED "*) state=PREEMPTED ;;
    *" JobState=RUNNING "*) return 0 ;;
    *" JobState="*) state=CANCELLED ;;
    *) [[ ${1-} == TERM ]] || return 0; state=UNKNOWN ;;
    esac
    echo "$state" >"$KILN_STATE/ending"
    # A program that works on after a warning has finished when it exits.
    [[ $state != TIMEOUT || ! -e $KILN_STATE/warned ]] || touch "$KILN_STATE/works-on"
}

may_go_on() { [[ $(<"$KILN_STATE/ending") =~ TIMEOUT|PREEMPTED ]]; }

# A requeue signals the program again, so it waits for as long as it can: until just before Slurm's SIGKILL.
requeue_in_time() {
    local grace
    grace=$(scontrol show config | sed -n 's/^KillWait *= *\([0-9]*\).*/\1/p')
    sleep $((grace > 8 ? grace - 8 : 0)) &
    wait $!
    trap '' TERM
    requeue
}

# A signal that only this shell got is left for each task to pick up.
pass_on() {
    [[ $1 != TERM ]] || ask_slurm TERM # this cannot wait for the program, since SIGKILL may come first
    if [[ ! $KILN_TIMER ]] && may_go_on; then
        requeue_in_time &
        KILN_TIMER=$!
    fi
    ! is_running || printf '%s ' "$(kill -l "$1")" >>"$KILN_STATE/signals"
}
for signal in HUP INT TERM USR1 USR2; do
    # shellcheck disable=SC2064
    trap "pass_on $signal" "$signal"
done

# Lightning and submitit call `scontrol requeue`, and an image has no Slurm. This stands in for it.
printf '%s\n' '#!/bin/sh' '[ "$1" = requeue ] || { echo "scontrol: only requeue works in an image" >&2; exit 1; }' \
    ': >"${0%/*}/../requeue"' >"$KILN_STATE/bin/scontrol"
chmod +x "$KILN_STATE/bin/scontrol"
(
    trap : HUP USR1 USR2
    until [[ -e $KILN_STATE/requeue ]]; do
        kill -0 $$ || exit
        sleep 1 &
        wait $!
    done
    rm "$KILN_STATE/requeue"
    trap '' TERM
    ask_slurm
    ! is_running || requeue
) &
KILN_LISTENER=$!

# A program that handles the warning may well exit with 0, and one that does not dies of it.
ended_by_the_warning() {
    local warned
    warned=$(cat "$KILN_STATE/warned" 2>/dev/null || echo 0)
    [[ $1 != 0 || ! -e $KILN_STATE/works-on ]] && (($1 == 138 || $(date +%s) - warned < 240))
}

finish() {
    local code=$? ending helper
    set +e
    for helper in "$KILN_LISTENER" ${KILN_TIMER:+"$KILN_TIMER"}; do kill "$helper" && wait "$helper"; done 2>/dev/null
    [[ $code != 0 || ! -s $KILN_STATE/code ]] || code=$(<"$KILN_STATE/code")
    ask_slurm
    rm -rf "${KILN_CACHE-}"
    if is_running && { [[ -e $KILN_STATE/requeue ]] || ended_by_the_warning "$code"; }; then
        echo TIMEOUT >"$KILN_STATE/ending"
    fi
    ! may_go_on || requeue
    if is_running; then
        { ((code)) && echo "FAILED $code" || echo "COMPLETED 0"; } >"$KILN_STATE/ending"
        echo "job $KILN_JOB ended with exit code $code"
        exit "$code"
    fi
    ending=$(<"$KILN_STATE/ending")
    echo "job $KILN_JOB was stopped: $ending"
    [[ $ending == TIMEOUT ]] && exit 124 || exit 143
}
trap finish EXIT

# Slurm must not requeue the last run either. It can be slow to answer, so it is asked only now that the traps are set.
((KILN_RESTARTS < 3)) || scontrol update JobId="$KILN_JOB" Requeue=0

set -euo pipefail

[[ -v HF_HUB_OFFLINE ]] || export HF_HUB_OFFLINE=1
[[ -v WANDB_MODE ]] || export WANDB_MODE=offline
export KILN_IMAGE=/project/out/builds/cu126-0.sif
export KILN_CACHE=/tmp/torchkiln-$UID-${SLURM_JOB_ID:-$$}
export KILN_RUNTIME=singularity

# Replaces this process with a command in the image. It is called inside each step, where Slurm sets the GPU mask.
in_image() {
    if [[ $(uname -m) != x86_64 ]]; then
        echo "error: the image is for" x86_64 "CPUs, and $HOSTNAME has $(uname -m) ones" >&2
        echo "hint: ask for other nodes, or build with --platform linux-$(uname -m)" >&2
        exit 3
    fi
    # Jobs corrupt kernel caches that they share over a network, so these stay on the node.
    mkdir -p "$KILN_CACHE"
    export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$KILN_CACHE/triton}
    export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$KILN_CACHE/inductor}
    export TORCH_EXTENSIONS_DIR=${TORCH_EXTENSIONS_DIR:-$KILN_CACHE/extensions}
    export MIOPEN_USER_DB_PATH=${MIOPEN_USER_DB_PATH:-$KILN_CACHE/miopen}
    export MIOPEN_CUSTOM_CACHE_DIR=${MIOPEN_CUSTOM_CACHE_DIR:-$KILN_CACHE/miopen}
    # +x leaves the program the user's own variables of these names.
    local +x models=/cache/huggingface
    if [[ -e $models/.torchkiln ]]; then # models have been downloaded for use with no network
        export HF_HOME=$models HF_HUB_CACHE=$models/hub HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
    fi
    export -n "${!KILN_@}"
    # Only what is set is forwarded: an empty mask would hide every GPU.
    local +x name part binds=(--bind="$KILN_CACHE")
    for name in {CUDA,ROCR,HIP}_VISIBLE_DEVICES; do
        [[ -z ${!name+set} ]] || export "APPTAINERENV_$name=${!name}" "SINGULARITYENV_$name=${!name}"
    done
    [[ ! -e /leonardo_work ]] || binds+=(--bind=/leonardo_work)
    [[ ! -e /leonardo_scratch ]] || binds+=(--bind=/leonardo_scratch)
    [[ ! -e /project ]] || binds+=(--bind=/project)
    [[ ! -e /cache/huggingface ]] || binds+=(--bind=/cache/huggingface)
    # A variable that names a temporary folder, a cache or a CA bundle must lead there inside too.
    local +x named='^(TMP|TEMP|[A-Z_]*(TMPDIR|CACHE|SCRATCH)[A-Z_]*|(HF|TORCH)_HOME|TORCH_EXTENSIONS_DIR|MIOPEN_USER_DB_PATH|[A-Z0-9_]*(CA_BUNDLE|CA_CERTS|CAINFO|CERT_FILE|CERT_DIR|_CERT|ROOTS_FILE_PATH))$'
    local +x system='^/(opt|var)?/*$|^/(usr|etc|proc|sys|dev|bin|sbin|lib|lib32|lib64|opt/env)(/|$)'
    for name in $(compgen -e); do
        [[ $name =~ $named ]] || continue
        part=${!name} # nothing can be mounted over a link in a folder that is mounted anyway
        while [[ $part == "${HOME:-/tmp}"/* || $part == /tmp/* || $part == "$PWD"/* ]]; do
            [[ ! -L $part ]] || export "$name=$(realpath -m -- "${!name}")"
            part=${part%/*}
        done
        if [[ ${!name} == /* && ${!name} != *[,:\"]* && -e ${!name} && " ${binds[*]-} " != *"=${!name} "* ]]; then
            [[ -d ${!name} && ${!name} =~ $system ]] || binds=(--bind="${!name}" "${binds[@]}")
        fi
    done
    cd -P . # the runtime starts in $PWD, which may lead through a link
    exec "$KILN_RUNTIME" --quiet exec --nv "${binds[@]}" "$KILN_IMAGE" "$@"
}

# Slurm signals every process, and the one that serves the image's files must outlive the program.
for helper in squashfuse_ll squashfuse fuse-overlayfs; do
    real=$(command -v "$helper") || continue
    printf '#!/bin/bash\ntrap "" HUP INT TERM USR1 USR2\nexec %q "$@"\n' "$real" >"$KILN_STATE/helpers/$helper"
    chmod +x "$KILN_STATE/helpers/$helper"
done
PATH=$KILN_STATE/helpers:$PATH

# These functions run in the image, under its sh. `supervise STATE COMMAND...` is a container's first process.
supervise() {
    KILN_STATE=$1 KILN_SIGNALLED=
    shift
    trap KILN_SIGNALLED=1 HUP INT TERM USR1 USR2 # the runtime repeats signals that the program has had from Slurm
    relay_signals </dev/null >/dev/null 2>&1 &
    KILN_RELAY=$!
    # The variable marks the program's processes, and setproctitle is asked not to erase it.
    (export PATH="$PATH:$KILN_STATE/bin" TORCHKILN_TASK=$$. SPT_NOENV=1 && exec "$@")
    set -- $?
    [ ! -s "$KILN_STATE/signals" ] || KILN_SIGNALLED=1
    # A shell or a launcher dies of a signal while its children are still saving, and the image ends with us.
    while [ -n "$KILN_SIGNALLED" ] && [ "$1" -gt 128 ] && [ -n "$(processes)" ]; do sleep 1; done
    kill -s ALRM "$KILN_RELAY" && wait "$KILN_RELAY" 2>/dev/null
    [ -n "$KILN_SIGNALLED" ] || return "$1"
    return "$1"
}

processes() { grep -lsF "TORCHKILN_TASK=$$." /proc/[0-9]*/environ | sed 's/[^0-9]//g'; }

# Whether process $1 has a handler for signal $2. A data loader's worker is a mere fork, and has only inherited it.
# One that catches even SIGVTALRM (26) catches everything, as a shell with an EXIT trap does, only to die of it.
handles() {
    read -r stat <"/proc/$1/stat" || return
    # shellcheck disable=SC2086
    set -- "$(sed -n 's/^SigCgt:.*\(.\{8\}\)$/0x\1/p' "/proc/$1/status")" "$2" ${stat##*) }
    [ $((${1:-0} >> ($2 - 1) & 1)) = 1 ] && [ $(($1 >> 25 & 1)) = 0 ] && [ $(($9 & 64)) = 0 ]
}

# Gives the batch shell's signals to the processes that handle them, or to all if none does.
relay_signals() {
    trap 'date +%s >"$KILN_STATE/warned"' USR1
    trap : HUP TERM USR2
    trap exit ALRM
    age=0 passed=0 told='' waited=0
    while :; do
        sleep 1 &
        wait $!
        age=$((age + 1))
        read -r signals <"$KILN_STATE/signals"
        # shellcheck disable=SC2086
        set -- $signals
        [ $# -gt "$passed" ] || continue
        shift "$passed"
        for pid in $(processes); do
            case "$told " in *" $pid "*) continue ;; esac
            handles "$pid" "$1" || continue
            [ "$1" != 10 ] || date +%s >"$KILN_STATE/warned"
            : >"$KILN_STATE/handled-$passed"
            kill "-$1" "$pid"
            told="$told $pid"
        done
        [ $age -gt 30 ] || continue # a program that is still starting has no handler yet
        [ $((waited += 1)) -gt 2 ] || continue # another rank may be the only one with a handler
        [ -e "$KILN_STATE/handled-$passed" ] || for pid in $(processes); do kill "-$1" "$pid"; done
        passed=$((passed + 1)) told='' waited=0
    done
}

supervisor() { echo "$(declare -f supervise processes handles relay_signals)"'; supervise "$@"'; }

# Runs a function of this script once on each node. Further arguments are options for srun.
on_each_node() {
    srun --nodes=1 --ntasks=1 --ntasks-per-node=1 --cpus-per-task=8 --gres=gpu:1 --export=ALL --wait=0 \
        --kill-on-bad-exit=1 "${@:2}" bash -c "$(declare -f); set -eu; $1" &
    wait_for $!
}

# A signal ends a plain wait, and this one goes on.
wait_for() {
    while kill -0 "$1" 2>/dev/null; do wait "$1" || true; done
    wait "$1"
}

# A bad node fails here, in seconds.
check() {
    (in_image torchkiln-doctor --device cuda)
}
on_each_node check --kill-on-bad-exit=0

commands=(
    'python a.py'
    'python b.py'
)
export KILN_LINE=${commands[SLURM_ARRAY_TASK_ID]}
echo "task $SLURM_ARRAY_TASK_ID runs: $KILN_LINE"

task() {
    in_image sh -c "$(supervisor)" torchkiln "$KILN_STATE" sh -c "$KILN_LINE"
}
on_each_node task
