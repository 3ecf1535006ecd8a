# shellcheck shell=bash disable=SC2016
# Sampling how busy the GPUs are while a program runs.

# Prints "id percent" for each GPU, every two seconds. NVIDIA's also get their uuid, which a mask may use.
kiln_sample_gpus() {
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
kiln_report_gpus() {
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

# Runs a command, and says afterwards how busy the GPUs were.
kiln_monitored() {
    local +x samples sampler code=0
    samples=$(mktemp)
    (trap '' USR1 USR2 && kiln_sample_gpus) >"$samples" 2>&1 &
    sampler=$!
    trap : HUP TERM USR1 USR2 # so that a job that runs out of time is still summed up
    ("$@") || code=$?
    kill "$sampler" 2>/dev/null || true
    kiln_report_gpus "$samples"
    rm -f "$samples"
    return "$code"
}
