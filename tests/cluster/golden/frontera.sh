#!/bin/bash -l
#SBATCH --job-name=cu124
#SBATCH --partition=rtx
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --time=2:00:00
#SBATCH --chdir=/project
#SBATCH --output=/project/logs/cu124-%j.log
# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.
# shellcheck disable=SC2016,SC2317  # the commands' own quoting; functions that only srun calls

module load tacc-apptainer || exit 3
set -euo pipefail

export KILN_IMAGE=/project/out/builds/cu124-0.sif
export KILN_CACHE=/tmp/torchkiln-$UID-${SLURM_JOB_ID:-$$}
export KILN_RUNTIME=apptainer

# Replaces this process with a command in the image. It is called inside each step, where Slurm sets the GPU mask.
in_image() {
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
    local +x name binds=(--bind="$KILN_CACHE")
    for name in {CUDA,ROCR,HIP}_VISIBLE_DEVICES; do
        [[ -z ${!name+set} ]] || export "APPTAINERENV_$name=${!name}" "SINGULARITYENV_$name=${!name}"
    done
    [[ ! -e /scratch1/me ]] || binds+=(--bind=/scratch1/me)
    [[ ! -e "${WORK:-/unset}" ]] || binds+=(--bind="${WORK:-/unset}")
    [[ ! -e /project ]] || binds+=(--bind=/project)
    [[ ! -e /cache/huggingface ]] || binds+=(--bind=/cache/huggingface)
    # A variable that names a temporary folder, a cache or a CA bundle must lead there inside too.
    local +x named='^(TMP|TEMP|[A-Z_]*(TMPDIR|CACHE|SCRATCH)[A-Z_]*|(HF|TORCH)_HOME|TORCH_EXTENSIONS_DIR|MIOPEN_USER_DB_PATH|[A-Z0-9_]*(CA_BUNDLE|CA_CERTS|CAINFO|CERT_FILE|CERT_DIR|_CERT|ROOTS_FILE_PATH))$'
    local +x system='^/(opt|var)?/*$|^/(usr|etc|proc|sys|dev|bin|sbin|lib|lib32|lib64|opt/env)(/|$)'
    for name in $(compgen -e); do
        if [[ $name =~ $named && ${!name} == /* && ${!name} != *[,:\"]* && -e ${!name} && " ${binds[*]-} " != *"=${!name} "* ]]; then
            [[ -d ${!name} && ${!name} =~ $system ]] || binds=(--bind="${!name}" "${binds[@]}")
        fi
    done
    cd -P . # the runtime starts in $PWD, which may lead through a link
    exec "$KILN_RUNTIME" --quiet exec --nv "${binds[@]}" "$KILN_IMAGE" "$@"
}

# Runs a function of this script once on each node. A failure ends the other nodes' runs, unless $2 is 0.
on_each_node() {
    srun --nodes=1 --ntasks=1 --export=ALL --kill-on-bad-exit="${2:-1}" bash -c "$(declare -f); set -eu; $1"
}

finish() {
    local code=$?
    rm -rf "$KILN_CACHE"
    echo "job $SLURM_JOB_ID ended with exit code $code"
}
trap finish EXIT
mkdir -p /project/logs

# A bad node fails here, in seconds.
check() {
    (in_image torchkiln-doctor --device cuda)
}
on_each_node check 0

commands=(
    'python a.py --lr 0.1'
    'python b.py > '"'"'b out'"'"''
)
export KILN_COUNT=${#commands[@]} KILN_LOGS=/project/logs/cu124-$SLURM_JOB_ID
rm -rf "$KILN_LOGS" # left by an earlier start, if the job was requeued
mkdir -p "$KILN_LOGS/.taken"
for ((n = 1; n <= KILN_COUNT; n++)); do
    printf '%s\n' "${commands[n - 1]}" >"$KILN_LOGS/$n.sh"
done

# Runs one command after another on one GPU. Making a folder claims a command, across nodes too.
work() {
    local +x n code
    for ((n = 1; n <= KILN_COUNT; n++)); do
        mkdir "$KILN_LOGS/.taken/$n" 2>/dev/null || continue
        echo "command $n starts on $SLURMD_NODENAME${1:+, GPU $1}"
        (in_image sh "$KILN_LOGS/$n.sh") </dev/null >"$KILN_LOGS/$n.log" 2>&1 && code=0 || code=$?
        echo "$code" >"$KILN_LOGS/$n.exit"
    done
}

task() {
    local +x gpu gpus workers=()
    IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-0,1,2,3}"
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(((SLURM_CPUS_ON_NODE + 3) / 4))}
    for gpu in "${gpus[@]::4}"; do
        CUDA_VISIBLE_DEVICES=$gpu work "$gpu" &
        workers+=($!)
    done
    wait "${workers[@]}"
}
on_each_node task

failed=0
for ((n = 1; n <= KILN_COUNT; n++)); do
    code=$(cat "$KILN_LOGS/$n.exit" 2>/dev/null || echo none)
    if [[ $code != 0 ]]; then
        echo "command $n failed with exit code $code: ${commands[n - 1]} (see $KILN_LOGS/$n.log)"
        failed=$((failed + 1))
    fi
done
echo "$((KILN_COUNT - failed)) of $KILN_COUNT commands succeeded"
[[ $failed == 0 ]]
