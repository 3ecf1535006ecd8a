# shellcheck shell=bash disable=SC2016,SC2154
# Writes the outcome of a recorded run, outside the image and with no torchkiln. runs/outcome.py reads it.
# A failure here never harms the run. These variables are set first:
#
#   kiln_record               The path of the run's record, without its suffix.
#   kiln_reads, kiln_stamps   The inputs, and what kiln_stamp said of each when it was hashed.
#   kiln_writes               The outputs, of which kiln_ignored has patterns to leave out.
#   kiln_hub_folders          The folders of the project's models in the Hugging Face cache.
#   kiln_code, kiln_code_in   The checksums of the code and its folder, if no snapshot keeps it as it was.

# These variables of the shell's can change a result, and hold no secret.
kiln_numerics=({OMP,MKL,OPENBLAS}_NUM_THREADS PYTHONHASHSEED CUBLAS_WORKSPACE_CONFIG NVIDIA_TF32_OVERRIDE SLURM_ARRAY_TASK_ID)

# Starts the outcome of a job. Each task of an array has its own, and so has each further use of a saved script.
kiln_record_job() {
    [[ $kiln_record ]] || return 0
    if [[ $kiln_work == kiln_script ]]; then # such jobs share a record, which may be that of the job that submitted them
        kiln_record=${kiln_record%/*}/$(basename "$kiln_record" | cut -d _ -f 1)_job$kiln_id
        kiln_record_start "$kiln_record.outcome" "$kiln_state/outputs-before" "job $kiln_id" "script ${kiln_script_name//$'\n'/ }" || true
        return
    fi
    local +x first=$kiln_record
    kiln_record+=${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
    if ! (set -C && printf 'format 1\njob %s\n' "$kiln_id" >"$kiln_record.outcome") 2>/dev/null; then
        ((kiln_restarts)) && grep -qsx "job $kiln_id" "$kiln_record.outcome" || kiln_record=${first}_job$kiln_id
    fi
    kiln_record_start "$kiln_record.outcome" "$kiln_state/outputs-before" "job $kiln_id" || true
}

kiln_record_job_end() {
    [[ ! -e $kiln_state/outputs-before ]] || kiln_record_end "$kiln_record.outcome" "$kiln_state/outputs-before" "$@"
}

# Notes the machine, the inputs and the code in the outcome $1, and lists the outputs' present state in the file $2.
kiln_record_start() (
    set +eo pipefail
    trap '' USR1 USR2
    local +x n name
    {
        if [[ -s $1 ]]; then kiln_outcome_so_far "$1"; else printf '%s\n' 'format 1' "${@:3}"; fi
        echo "started $(date +%s)"
        kiln_describe_machine
        for name in "${kiln_numerics[@]}"; do [[ ! ${!name} =~ ^[[:print:]]+$ ]] || echo "variable $name=${!name}"; done
        for n in "${!kiln_reads[@]}"; do
            [[ $(kiln_stamp "${kiln_reads[n]}") == "${kiln_stamps[n]}" ]] || echo "read $n=$(kiln_digest "${kiln_reads[n]}")"
        done
        [[ ! $kiln_code ]] || (cd "$kiln_code_in" && LC_ALL=C sha256sum --check "$kiln_code") | sed -n 's,^\./\(.*\): FAILED.*,changed \1,p'
        if [[ ! -e $2 ]]; then # a requeued job goes on with the outputs of its earlier runs
            kiln_list_outputs >"$2"
            echo "found $(tr -cd '\0' <"$2" | wc -c)"
            kiln_find_in_outputs -maxdepth 2 -- -type d ! -name '*[[:cntrl:]]*' -printf 'folder %p\n' | sed 100q
        fi
        echo 'state STARTED'
    } 2>/dev/null | kiln_replace "$1"
)

# Adds the state $3 and the exit code $4 to the outcome $1, and then the digests of the files that differ from the list $2.
kiln_record_end() (
    set +eo pipefail
    trap '' HUP INT TERM USR1 USR2
    local +x folder
    {
        kiln_outcome_so_far "$1"
        printf '%s\n' "state $3" ${4:+"code $4"} "ended $(date +%s)"
        for folder in "${kiln_hub_folders[@]}"; do echo "model ${folder##*/}=$(cat "$folder/refs/main")"; done
    } 2>/dev/null | kiln_replace "$1"
    # Hashing may last beyond the time limit, so the ending is on the disk already.
    {
        cat "$1"
        echo hashed
        LC_ALL=C comm -z -13 "$2" <(kiln_list_outputs) | LC_ALL=C sed -z 's,^[^/]*,,' |
            xargs -0r -n 16 -P "$(kiln_cores)" sha256sum | LC_ALL=C sort -k 2 | sed 's/^/wrote /'
    } 2>/dev/null | kiln_replace "$1"
)

kiln_outcome_so_far() { LC_ALL=C sed '/^state /,$d' "$1"; }

# Puts the standard input in the place of the file $1, whole or not at all.
kiln_replace() {
    local +x draft=${1%/*}/.${1##*/}.part
    cat >"$draft" && mv -f "$draft" "$1"
}

kiln_cores() { env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc; }

kiln_describe_machine() {
    local +x gpu=''
    echo "node ${SLURMD_NODENAME:-$HOSTNAME}"
    sed -n '/^\(model name\|CPU part\)/{s/[^:]*: /cpu /p;q}' /proc/cpuinfo
    echo "cores $(kiln_cores)"
    case $kiln_gpu in
    nvidia) gpu=$(timeout 20 nvidia-smi --query-gpu=name,driver_version --format=csv,noheader) || gpu='' ;;
    amd) gpu=$(cat /sys/class/drm/card*/device/product_name | sed "s/\$/, $(cat /sys/module/amdgpu/version || uname -r)/") ;;
    esac
    gpu=${gpu%%$'\n'*}
    [[ ! $gpu ]] || printf '%s\n' "gpu ${gpu%, *}" "driver ${gpu##*, }"
}

# Prints a short text that changes whenever a file at the path $1 does. It reads no file.
kiln_stamp() { find -L "$1" -type f -printf '%s %T@ %C@ %P\0' 2>/dev/null | LC_ALL=C sort -z | cksum; }

# Prints the sha256 of the file $1, or that of a folder's listing. runs/digests.py gives the same.
kiln_digest() {
    if [[ -d $1 ]]; then
        (cd "$1" && find -L . -type f -print0 | LC_ALL=C sort -z | xargs -0r sha256sum) | sha256sum
    else
        sha256sum <"$1"
    fi | cut -c -64
}

kiln_list_outputs() { kiln_find_in_outputs -- -type f -printf '%s %T@ %C@ %p\0' | LC_ALL=C sort -zu; }

# Runs find on the outputs. Its options come before the word --, and its tests after it.
kiln_find_in_outputs() {
    local +x pattern options=() ignored=(-name __pycache__)
    while [[ $1 != -- ]]; do options+=("$1") && shift; done
    for pattern in "${kiln_ignored[@]}"; do ignored+=(-o -path "$pattern"); done
    ((${#kiln_writes[@]} == 0)) || find -H "${kiln_writes[@]}" "${options[@]}" \( "${ignored[@]}" \) -prune -o "${@:2}"
}
