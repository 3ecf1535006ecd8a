#!/bin/bash
#SBATCH --job-name=cu121
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --gres=gpu:1
#SBATCH --mem=64G
#SBATCH --dependency=afterany:12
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

# Prints "id percent" for each GPU, every two seconds. NVIDIA's also get their uuid, which a mask may use.
sample_gpus() {
    local amd='NR == 1 || !c { for (i = 1; i <= NF; i++) if ($i ~ /^(gfx_activity|gfx_usage|GPU use)/) c = i; next }
        { sub(/^card/, "", $1); print $1, $c }'
    while true; do
        if command -v nvidia-smi >/dev/null; then
            nvidia-smi --query-gpu=index,utilization.gpu,uuid --format=csv,noheader,nounits | tr -d ,
        elif command -v amd-smi >/dev/null; then
            amd-smi metric --usage --csv | awk -F, "$amd"
        elif command -v rocm-smi >/dev/null; then
            rocm-smi --showuse --csv | awk -F, "$amd"
        fi 2>/dev/null || true
        sleep 2
    done
}

# Sums up those samples, for the GPUs that the mask leaves us.
report_gpus() {
    awk -v mask="${ROCR_VISIBLE_DEVICES:-${CUDA_VISIBLE_DEVICES:-}}" -v host="$HOSTNAME" '
        $2 !~ /^[0-9.]+$/ || (mask != "" && !index("," mask ",", "," $1 ",") && !($3 && index(mask, $3))) { next }
        !($1 in samples) { ids[++gpus] = $1 }
        { samples[$1]++; sum[$1] += $2; if ($2 > peak[$1]) peak[$1] = $2 }
        END {
            for (n = 1; n <= gpus; n++) {
                id = ids[n]
                printf "GPU %s on %s: %.0f%% busy on average, %d%% at most, in %d samples\n",
                    id, host, sum[id] / samples[id], peak[id], samples[id]
                if (peak[id] > 0) used++
            }
            if (!gpus) print "warning: no GPU could be sampled on " host ": that needs nvidia-smi, amd-smi or rocm-smi, and no MIG"
            else if (!used) print "warning: the program never used the GPU; move the model and its data with .to(\"cuda\")"
            else if (used < gpus) print "warning: " (gpus - used) " of " gpus " GPUs were never used"
        }' "$1" >&2
}

monitored() {
    local samples sampler code=0
    samples=$(mktemp)
    sample_gpus >"$samples" 2>&1 &
    sampler=$!
    trap : TERM # so that a job that runs out of time is still summed up
    ("$@") || code=$?
    kill "$sampler" 2>/dev/null || true
    report_gpus "$samples"
    rm -f "$samples"
    return "$code"
}

# Runs a function of this script once on each node. A failure ends the other nodes' runs, unless $2 is 0.
on_each_node() {
    srun --nodes=1 --ntasks=1 --cpus-per-task=16 --gres=gpu:1 --export=ALL --kill-on-bad-exit="${2:-1}" bash -c "$(declare -f); set -eu; $1"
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

task() {
    in_image python train.py --note 'it'"'"'s $HOME'
}
on_each_node 'monitored task'
