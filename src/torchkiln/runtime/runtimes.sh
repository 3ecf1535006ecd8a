# shellcheck shell=bash disable=SC2016,SC2154
# The runtimes. Each has a row in runtimes.py, and replaces this process with its arguments, run in the image.
# start.sh describes the variables that they read.

kiln_apptainer() {
    local +x name n target options=("${kiln_options[@]}")
    # These survive --cleanenv. Only what is set is forwarded, since an empty mask would hide every GPU.
    for name in {CUDA,ROCR,HIP}_VISIBLE_DEVICES KILN_ENV; do
        [[ ! -v $name ]] || export "APPTAINERENV_$name=${!name}" "SINGULARITYENV_$name=${!name}"
    done
    unset KILN_ENV
    case $kiln_no_gpu_flag$kiln_gpu in
    nvidia) options+=(--nv) ;;
    amd) options+=(--rocm) ;;
    esac
    kiln_find_mounts
    for n in "${!kiln_sources[@]}"; do kiln_add_bind_option "${kiln_sources[n]}" "${kiln_targets[n]}" "${kiln_modes[n]#rw}"; done
    kiln_require_data
    for n in "${!kiln_data[@]}"; do
        target=${kiln_data_targets[n]}
        [[ $kiln_dry_run || $target != "$PWD"/* ]] || mkdir -p -- "$target" 2>/dev/null || true # as not every runtime does
        kiln_add_bind_option "${kiln_data[n]}" "$target" image-src=/,ro
    done
    [[ ! $kiln_workdir ]] || options+=("--pwd=$PWD")
    if [[ $kiln_image_dir ]] && kiln_fill_in "$kiln_image_dir"; then kiln_image=$kiln_filled/${kiln_image##*/}; fi
    kiln_program=${kiln_program:-$(type -P apptainer || type -P singularity || echo apptainer)}
    kiln_shield_helpers
    kiln_launch "$kiln_program" --quiet exec "${options[@]}" "$kiln_image" "$@"
}

# Adds to kiln_apptainer's options the one that shows $1 at $2, with the mount options $3.
kiln_add_bind_option() {
    if [[ $1$2 == *[,:\"\\]* ]]; then # --bind would split such a path
        options+=("--mount=type=bind,\"src=${1//\"/\"\"}\",\"dst=${2//\"/\"\"}\"${3:+,$3}")
    elif [[ $3 || $1 != "$2" ]]; then
        options+=("--bind=$1:$2${3:+:$3}")
    else
        options+=("--bind=$1")
    fi
}

kiln_podman() {
    local +x tag=localhost/$kiln_tag files processes ids device
    local +x options=(--rm --interactive --pull=never --log-driver=none --env-host --workdir="$PWD")
    options+=(--network=host --ipc=host --security-opt=label=disable)
    kiln_shield_helpers
    # The tasks of a node share podman's store, and the first one fills it.
    # It is asked with `images`, since podman-hpc shows its shared store to no other query.
    [[ $kiln_dry_run || $("$kiln_program" images --quiet "$tag") ]] || flock "/tmp/torchkiln-$UID.podman" \
        sh -c '[ -n "$("$0" images --quiet "$1")" ] || "$0" load --quiet --input "$2" >&2' "$kiln_program" "$tag" "$kiln_image"
    # crun leaves the program in the job's control group, but cannot start where both versions of them are in use.
    if type crun &>/dev/null && ! grep -qs . /sys/fs/cgroup/unified/cgroup.controllers; then
        options+=(--runtime=crun --cgroups=disabled)
    elif type runc &>/dev/null; then
        options+=(--runtime=runc)
    fi
    # The host's limits hold inside. podman may not ask for more processes than there are ids.
    files=$(ulimit -Sn):$(ulimit -Hn) processes=$(ulimit -Su) ids=$(</proc/sys/kernel/pid_max)
    processes=${processes/unlimited/1048576}
    ((processes < ids)) || processes=$ids
    options+=(--ulimit="nofile=${files//unlimited/-1}" --ulimit="nproc=$processes:$processes")
    [[ ! -t 0 || ! -t 1 ]] || options+=(--tty)
    case $kiln_no_gpu_flag$kiln_gpu/${kiln_program##*/} in
    nvidia/*hpc) [[ ! -e /dev/nvidiactl ]] || options+=(--gpu) ;;
    nvidia/*) [[ ! -e /dev/nvidiactl ]] || options+=(--device=nvidia.com/gpu=all) ;;
    amd/*) [[ ! -e /dev/kfd ]] || options+=(--device=/dev/kfd --device=/dev/dri --group-add=keep-groups) ;;
    esac
    for device in /dev/infiniband /dev/cxi[0-9]*; do [[ ! -e $device ]] || options+=(--device="$device"); done
    kiln_find_volumes : /tmp "$HOME" "$PWD"
    kiln_drop_host_variables
    kiln_launch "$kiln_program" run "${options[@]}" "${kiln_volumes[@]/#/--volume=}" "${kiln_options[@]}" "$tag" "$@"
}

# srun has started this step in the image already, with the options that kiln_step gave it.
kiln_pyxis() {
    kiln_drop_host_variables
    kiln_launch "$@"
}

# Docker is started through its SDK, which gets the volumes and the command from a dry run of this.
kiln_docker() {
    kiln_find_volumes :
    kiln_launch "${kiln_volumes[@]}" -- "$@"
}

kiln_plain_environment() {
    kiln_launch "$(realpath -- "$kiln_image")/bin/torchkiln-exec" "$@"
}

# Keeps Slurm's signals, which go to every process of a job, from the helper that serves the image's files.
kiln_shield_helpers() {
    local +x helper real top folder
    [[ $SLURM_JOB_ID && ! $kiln_dry_run ]] || return 0
    for helper in squashfuse_ll squashfuse fuse-overlayfs; do
        real=$(type -P "$helper") || continue
        for top in "/tmp/torchkiln-$UID.shields" "$HOME/.torchkiln-shields"; do # /tmp may forbid running programs
            [[ -d $top ]] || mkdir -m 700 "$top" 2>/dev/null || true
            [[ -O $top && ! -L $top ]] || continue
            [[ $real != "$top"/* ]] || break
            folder=$top$real # one for each real helper, since jobs with different runtimes share a node
            if [[ ! -e $folder/$helper ]]; then
                mkdir -p "$folder"
                printf '#!/bin/bash -p\ntrap "" HUP INT TERM USR1 USR2\nexec %q "$@"\n' "$real" >"$folder/.$BASHPID"
                chmod +x "$folder/.$BASHPID" && mv -f "$folder/.$BASHPID" "$folder/$helper"
            fi
            [[ -x $folder/$helper ]] && PATH=$folder:$PATH && break
        done
    done
    return 0
}

# Drops the variables that lead to the host's programs and libraries, as an image does by itself under Apptainer.
# One stays if it has changed since kiln_prepare, because the site's profile or the runtime has then set it.
kiln_drop_host_variables() {
    local +x entry
    unset PYTHONPATH PYTHONHOME VIRTUAL_ENV BASH_ENV "${!LC_@}"
    for entry in "${kiln_host_variables[@]}"; do
        if [[ $(printenv "${entry%%=*}") == "${entry#*=}" ]]; then unset "${entry%%=*}"; fi
    done
    for entry in "${kiln_site_env[@]}"; do [[ -v ${entry%%=*} ]] || export "${entry?}"; done
}
