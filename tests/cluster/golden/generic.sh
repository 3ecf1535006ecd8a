#!/bin/bash
#SBATCH --job-name=cu121
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --comment="a \"b\" #c"
#SBATCH -C a100
#SBATCH --chdir=/project
#SBATCH --output=/project/logs/cu121-%j.log
# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.
# shellcheck disable=SC2016,SC2317  # the commands' own quoting; functions that only srun calls

set -euo pipefail

export KILN_IMAGE=/project/out/builds/cu121-0.sif
export KILN_CACHE=/tmp/torchkiln-$UID-${SLURM_JOB_ID:-$$}
KILN_RUNTIME=$(command -v apptainer || command -v singularity || echo apptainer)
export KILN_RUNTIME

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
    srun --nodes=1 --ntasks=1 --gres=gpu:1 --export=ALL --kill-on-bad-exit="${2:-1}" bash -c "$(declare -f); set -eu; $1"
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

# The images take turns, so that the node's drift hits them alike.
task() {
    local images=(/project/out/builds/cu121-0.sif) run runs=() code=0
    for KILN_IMAGE in "${images[@]}"; do
        in_image torchkiln-bench --threads=4 --take-turns="$KILN_CACHE" &
        runs+=($!)
    done
    for run in "${runs[@]}"; do
        wait "$run" || code=$?
    done
    return "$code"
}
on_each_node task
