# shellcheck shell=bash disable=SC2016,SC2034,SC2154
# The kinds of work that a job can do. Each has a function for the batch shell, and one for its task on a node.
# Besides those of job.sh, they read these variables:
#
#   kiln_work_options   Further options for srun, for work that has several tasks on a node or needs MPI.
#   kiln_mpi            Set if several tasks talk through MPI.
#   kiln_own_ranks      Set if the one task has several GPUs, and Lightning is to start a process for each.

# Starts the function $1 as the task of each node, with the other arguments in kiln_argv.
kiln_start_tasks() {
    local +x check=''
    kiln_argv=("${@:2}")
    [[ $kiln_runtime != kiln_pyxis ]] || check='if ((!SLURM_LOCALID)); then kiln_check_node; fi; '
    kiln_step "$check${kiln_stage:+kiln_stage_data; }${kiln_watcher:+kiln_watch_gpus; }$1" "${kiln_work_options[@]}"
}

# One command.

kiln_command() {
    if [[ $kiln_mpi ]]; then
        # Each task has a user namespace of its own, so MPI cannot read another's memory directly.
        export MPIR_CVAR_CH4_CMA_ENABLE=0 UCX_POSIX_USE_PROC_LINK=n UCX_TLS=${UCX_TLS:-^cma}
        export OMPI_MCA_smsc=^cma OMPI_MCA_btl_vader_single_copy_mechanism=none
    fi
    kiln_start_tasks kiln_command_task "$@"
}

kiln_command_task() {
    [[ ! $kiln_own_ranks ]] || unset SLURM_NTASKS # Lightning would leave the other GPUs' processes to Slurm
    kiln_prepare_supervisor
    kiln_exec "${kiln_supervisor[@]}" "${kiln_argv[@]}"
}

# The line of a sweep that belongs to this task of an array.

kiln_line() {
    shift "$SLURM_ARRAY_TASK_ID"
    echo "task $SLURM_ARRAY_TASK_ID runs: $1"
    kiln_command sh -c "$1"
}

# One command under torchrun.

kiln_distributed() {
    [[ $1 != *.py ]] || set -- python3 -u "$@"
    kiln_start_tasks kiln_distributed_task "$@"
}

kiln_distributed_task() {
    local +x torchrun='
import sys
sys.path = [folder for folder in sys.path if folder]
import contextlib, datetime, signal
from torch.distributed import run
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import api

# torchrun would die of SIGUSR1, and kill its ranks 30 s after SIGTERM.
api._terminate_process_handler = ignore = lambda *_: None
signal.signal(signal.SIGUSR1, ignore), signal.signal(signal.SIGUSR2, ignore)

# The first node holds the store. If it left first, a slower node would log a traceback in a job that went well.
def exit_barrier(agent):
    super(LocalElasticAgent, agent)._exit_barrier()
    group, store = agent._worker_group, agent._store
    with contextlib.suppress(RuntimeError):
        if group.group_rank:
            return store.set(f"left/{group.group_rank}", "yes")
        for node in range(1, group.group_world_size):
            store.wait([f"left/{node}"], datetime.timedelta(seconds=30))

LocalElasticAgent._exit_barrier = exit_barrier
run.main([word.replace("$", "$$") for word in sys.argv[1:]])  # it fills in $variables'
    kiln_prepare_supervisor
    kiln_exec python3 -c "$torchrun" --nnodes="$kiln_nodes" --nproc_per_node="${kiln_gpus:-1}" \
        --node_rank="$SLURM_NODEID" --master_addr="$MASTER_ADDR" --master_port="$MASTER_PORT" \
        --no_python -- "${kiln_supervisor[@]}" "${kiln_argv[@]}"
}

# All lines of a sweep, one on each GPU at a time.

kiln_each() {
    local +x n=0 line code failed=0 status=0
    kiln_count=$# kiln_lines=$kiln_logs/$kiln_name-$SLURM_JOB_ID
    # Ids repeat on another cluster, and an earlier job's output must not be lost.
    if ((!kiln_restarts)) && [[ -e $kiln_lines ]]; then
        mv -T --backup=numbered "$kiln_lines" "$kiln_lines.$(date -r "$kiln_lines" +%s)"
    fi
    rm -rf "$kiln_lines/.taken"
    mkdir -p "$kiln_lines/.taken"
    for line; do
        n=$((n + 1))
        printf '%s\n' "$line" >"$kiln_lines/$n.sh"
    done
    kiln_start_tasks kiln_each_task
    n=0
    for line; do
        n=$((n + 1))
        if ! code=$(cat "$kiln_lines/$n.exit" 2>/dev/null); then
            echo "command $n did not finish: $line"
            failed=$((failed + 1)) status=$((kiln_warn ? 138 : 1))
        elif [[ $code != 0 ]]; then
            echo "command $n failed with exit code $code: $line (see $kiln_lines/$n.log)"
            failed=$((failed + 1)) status=$((status ? status : 1))
        fi
    done
    echo "$(($# - failed)) of $# commands succeeded"
    exit "$status"
}

kiln_each_task() {
    local +x mask=CUDA_VISIBLE_DEVICES gpu gpus worker workers=()
    [[ $kiln_gpus ]] || { kiln_take_lines; return; }
    trap : HUP TERM USR1 USR2
    [[ $kiln_gpu != amd ]] || mask=ROCR_VISIBLE_DEVICES
    IFS=, read -ra gpus <<<"${!mask:-${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((kiln_gpus - 1)))}}"
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(((SLURM_CPUS_ON_NODE + kiln_gpus - 1) / kiln_gpus))}
    for gpu in "${gpus[@]::kiln_gpus}"; do
        (export "$mask=$gpu" && kiln_take_lines "$gpu") &
        workers+=($!)
    done
    for worker in "${workers[@]}"; do kiln_wait_for "$worker"; done
}

# Runs one line after another, on the GPU $1. Making a folder claims a line, across nodes too.
kiln_take_lines() {
    local +x n code stopped=
    trap stopped=1 HUP TERM
    trap : USR1 USR2
    for ((n = 1; n <= kiln_count; n++)); do
        [[ ! $stopped ]] || return 0
        [[ ! -e $kiln_lines/$n.exit ]] || continue # it ended before the job was requeued
        mkdir "$kiln_lines/.taken/$n" 2>/dev/null || continue
        echo "command $n starts on $SLURMD_NODENAME${1:+, GPU $1}"
        (
            kiln_sweep_line=$n
            kiln_prepare_supervisor "$(wc -w <"$kiln_state/signals")" # those signals were for earlier lines
            kiln_exec "${kiln_supervisor[@]}" sh -c "$(<"$kiln_lines/$n.sh")"
        ) </dev/null >>"$kiln_lines/$n.log" 2>&1 && code=0 || code=$?
        [[ ! $kiln_warn || $code == 0 || ($code != 138 && ! -e $kiln_state/warned) ]] || stopped=1
        [[ " $(<"$kiln_state/signals")" != *" 15 "* ]] || stopped=1
        [[ $stopped ]] || echo "$code" >"$kiln_lines/$n.exit"
        # This line has finished, but no other starts so near the limit.
        [[ ! $kiln_warn || (! -s $kiln_state/signals && ! -e $kiln_state/warned) ]] || stopped=1
    done
}

# The benchmark, in each image.

kiln_bench() {
    if ((kiln_nodes > 1)); then
        kiln_start_tasks kiln_bench_across_nodes "$@"
    else
        kiln_start_tasks kiln_bench_in_turns "$@"
    fi
}

# Lets every node take part in the all-reduce. The first then times the rest, and saves the result.
kiln_bench_across_nodes() {
    local +x n
    for n in "${!kiln_images[@]}"; do
        (kiln_use_image "$n" && kiln_exec torchkiln-bench "${kiln_argv[@]}" --nodes="$kiln_nodes")
        MASTER_PORT=$((MASTER_PORT + 1))
    done
}

# Lets the images take turns, so that the node's drift hits them alike.
kiln_bench_in_turns() {
    local +x n run runs=() code=0
    kiln_find_node_cache
    for n in "${!kiln_images[@]}"; do
        (kiln_use_image "$n" && kiln_exec torchkiln-bench "${kiln_argv[@]}" --take-turns="$kiln_cache") &
        runs+=($!)
    done
    for run in "${runs[@]}"; do wait "$run" || code=$?; done
    return "$code"
}

# Adds to the mounts the snapshot's copy of each file that has changed since submission, or that no program writes to.
kiln_mount_snapshot() {
    local +x name root changed target scripts_and_settings='\.(sh|bash|so|ya?ml|json|jsonnet|gin|ini|cfg|conf)$'
    root=$(readlink "$kiln_snapshot/project")
    kiln_mounts+=("$kiln_snapshot/python::ro") # pip would install there, for every job that shares the snapshot
    changed=$(cd "$root" && LC_ALL=C sha256sum --check "$kiln_snapshot/SHA256SUMS" 2>/dev/null | sed -n 's/: FAILED.*//p') || true
    while IFS= read -r name; do
        if [[ ! $name ]]; then
            continue
        elif [[ $name != *.py && ! -f $root/$name ]]; then
            echo "$name has been deleted since the job was submitted; its copy is in $kiln_snapshot/code" >&2
        elif [[ $kiln_runtime == kiln_plain_environment ]]; then
            [[ $name =~ $scripts_and_settings && $name != *environment.y*ml ]] || continue
            kiln_fail 2 "$name has changed since the job was submitted, and a plain environment cannot mount its copy" \
                "submit the job again, or with --no-snapshot"
        elif [[ $SLURM_PROCID != [1-9]* ]]; then
            echo "$name has changed since the job was submitted; the job reads it as it was, and cannot write to it" >&2
        fi
    done <<<"$changed"
    while IFS= read -r name; do
        [[ -f $root/$name ]] || continue
        target=$root/$name
        [[ ! -L $target && ! -L ${target%/*} ]] || target=$(realpath -- "$target")
        kiln_mounts+=("$kiln_snapshot/code/$name:${target//:/$kiln_colon}:ro")
    done <<<"$changed"$'\n'"$(<"$kiln_snapshot/mounted")"
}
