# shellcheck shell=bash disable=SC2016,SC2034,SC2154
# Starts a command in an image. Every way into an image ends in kiln_exec, and none needs torchkiln on this machine.
# The script that reads this library has set these variables first. One that is unset is empty.
#
#   kiln_image, kiln_tag        The image's path, and its name in podman's store.
#   kiln_machine, kiln_gpu      The CPU that it needs, as uname spells it, and its GPUs: nvidia, amd or cpu.
#   kiln_runtime                The function of runtimes.sh that starts it, such as kiln_apptainer.
#   kiln_program, kiln_options  The runtime's program, and the options that this site or host needs.
#   kiln_program_dir            A folder to add to PATH, for a node that has no runtime of its own.
#   kiln_no_gpu_flag            Set where the site's runtime passes the GPUs on by itself.
#   kiln_image_dir              The only folder from which the site's runtime starts images.
#   kiln_modules, kiln_login    The modules to load, and whether to read the login profile even if `module` is known.
#   kiln_mounts                 What to mount if it exists. Each is a path, or SOURCE:TARGET:ro or SOURCE:TARGET:rw.
#   kiln_node_mounts            The same, with $VARIABLES that only the node can fill in.
#   kiln_binds                  The same, for what the user asked for, which must exist.
#   kiln_data, kiln_data_targets   The squashfs files to mount, and the folder that each stands for.
#   kiln_libraries              The site's library folders and files, to mount and search. They may have $VARIABLES and *.
#   kiln_workdir, kiln_project  Where the command starts, and where the project's own package is imported from.
#   kiln_inner_workdir          Where the command moves once it is inside, if another folder is mounted there.
#   kiln_extras                 The folder with the packages of --with.
#   kiln_record                 The path of a recorded run's record. kiln_build and kiln_commit come with it.
#   kiln_site_env               NAME=VALUE for each variable that the site sets unless the user has.
#   kiln_env_file, KILN_ENV     The values of --env, in a private file or in octal. They never enter a command line.
#   kiln_local_dir              The node's own disk, if compiled kernels are to be cached there.
#   kiln_models, kiln_offline   The Hugging Face folder that `download` fills, and whether to use it with no network.
#   kiln_uses                   The folder in which to note that a job of the user's own runs in this build.
#   kiln_dry_run                Set to print the environment and the command instead of running it.
#
# Locals are declared with +x, which leaves the program any variable of the user's that has the same name.

# A variable with such a name holds a path that programs write to, or need for HTTPS.
kiln_path_variables='^(TMP|TEMP|[A-Z_]*(TMPDIR|CACHE|SCRATCH)[A-Z_]*|(HF|TORCH)_HOME|HF_TOKEN_PATH|TORCH_EXTENSIONS_DIR|MIOPEN_USER_DB_PATH|[A-Z0-9_]*(CA_BUNDLE|CA_CERTS|CAINFO|CERT_FILE|CERT_DIR|_CERT|ROOTS_FILE_PATH))$'
# Mounting one of these folders would hide the image's own.
kiln_system_folders='^/(opt|var)?/*$|^/(usr|etc|proc|sys|dev|bin|sbin|lib|lib32|lib64|opt/env)(/|$)'
# This stands for a colon in the TARGET of a mount.
kiln_colon=$'\x1f'

# Ends the script with exit code $1, the message $2 and the hint $3.
kiln_fail() {
    printf 'error: %s\nhint: %s\n' "$2" "$3" >&2
    exit "$1"
}

# Loads the site's modules and sets its variables. A job does this once, and its steps inherit the result.
kiln_prepare() {
    local +x entry
    for entry in "${kiln_modules[@]}"; do module load "$entry" || exit 3; done
    set -eo pipefail
    kiln_host_variables=("CC=$CC" "CXX=$CXX" "LD_LIBRARY_PATH=$LD_LIBRARY_PATH" "LD_PRELOAD=$LD_PRELOAD")
    for entry in "${kiln_site_env[@]}"; do [[ -v ${entry%%=*} ]] || export "${entry?}"; done
    [[ ! $kiln_program_dir || :$PATH: == *:"$kiln_program_dir":* ]] || PATH+=:$kiln_program_dir
    if [[ $SLURM_JOB_ID && $kiln_uses && ! $kiln_dry_run ]]; then # `clean` spares a build while this job lasts
        { mkdir -p "$kiln_uses" && : >"$kiln_uses/${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}.$(stat -Lc %i "$kiln_image")"; } 2>/dev/null || true
    fi
    if [[ $kiln_env_file ]]; then
        [[ -r $kiln_env_file ]] || kiln_fail 2 "$kiln_env_file holds the values of --env, and cannot be read" \
            "only the user who gave them can use them; repeat the torchkiln command that wrote this script"
        KILN_ENV=$(od -An -vto1 <"$kiln_env_file" | tr -d '\n')
        export KILN_ENV
    fi
}

# Replaces this process with a command in the image. A job calls it inside each step, where Slurm sets the GPU mask.
kiln_exec() {
    [[ ! $kiln_machine || $HOSTTYPE == "$kiln_machine" ]] || kiln_fail 3 \
        "the image is for $kiln_machine CPUs, and $HOSTNAME has $HOSTTYPE ones" \
        "ask for other nodes, or build with --platform linux-$HOSTTYPE"
    cd -P -- "${kiln_workdir:-.}" || exit 2 # a runtime starts in $PWD, which may lead through a link
    if [[ $kiln_extras ]]; then # a job that the program submits gets these with its mounts and its variables
        kiln_mounts+=("$kiln_extras::rw")
        set -- /bin/sh -c 'export PATH="$1/bin:$PATH" PYTHONPATH="$1${PYTHONPATH:+:$PYTHONPATH}"; shift; exec "$@"' sh "$kiln_extras" "$@"
        kiln_extras=''
    fi
    kiln_open_channel
    kiln_set_variables
    kiln_find_libraries
    local +x told=(${kiln_project:+"TORCHKILN_PROJECT=$kiln_project"})
    [[ ! $kiln_record ]] || told+=("TORCHKILN_RUN=${kiln_record##*/}" "TORCHKILN_BUILD=$kiln_build" "TORCHKILN_COMMIT=$kiln_commit")
    [[ ! $kiln_inner_workdir ]] || set -- /bin/sh -c 'cd "$1" && shift && exec "$@"' sh "$kiln_inner_workdir" "$@"
    if [[ $KILN_ENV || ${told[*]} || $kiln_library_path ]]; then
        # These are set inside, where no runtime can expand, split or replace a value. The driver's folder stays last.
        local +x inside='[ -z "$KILN_ENV" ] || eval "$(printf "$(printf \\\\%s $KILN_ENV)")"; unset KILN_ENV
            [ -z "$1" ] || case :$LD_LIBRARY_PATH: in *:"$1":*) ;; *)
                export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$1" ;; esac; shift; exec "$@"'
        [[ $kiln_runtime == kiln_plain_environment ]] || kiln_library_path+=:/.singularity.d/libs
        set -- ${told:+env} "${told[@]}" /bin/sh -c "$inside" sh "${kiln_library_path#:}" "$@"
    fi
    # The channel notes the image's own variables, so as to hand on to a job only what the program has changed.
    [[ ! $kiln_channel ]] || set -- /bin/sh -c 'PATH=$PATH:$1; cat /proc/self/environ >"$1/variables"; shift; exec "$@"' \
        sh "$kiln_channel_inside" "$@"
    "$kiln_runtime" "$@"
}

# Adds the site's libraries to the mounts and to kiln_library_path. A single file goes where the driver's libraries do.
kiln_find_libraries() {
    local +x entry paths path
    for entry in "${kiln_libraries[@]}"; do
        kiln_fill_in "$entry" || continue
        mapfile -t paths < <(compgen -G "$kiln_filled")
        for path in "${paths[@]}"; do
            if [[ -d $path ]]; then
                [[ $path =~ $kiln_system_folders ]] || kiln_mounts+=("$path::ro") kiln_library_path+=:$path
            elif [[ $kiln_runtime != kiln_plain_environment ]]; then
                kiln_mounts+=("$path:/.singularity.d/libs/${path##*/}:ro") kiln_library_path+=:/.singularity.d/libs
            fi
        done
    done
}

# Exports the variables that a program gets from torchkiln. One that the user has set wins.
kiln_set_variables() {
    # Slurm sets these too, and ROCm would apply them on top of its own mask.
    [[ $kiln_gpu != amd || ! -v ROCR_VISIBLE_DEVICES ]] || unset CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
    if [[ $kiln_local_dir ]]; then
        # Jobs corrupt kernel caches that they share over a network, so these stay on the node.
        kiln_find_node_cache
        (umask 077 && mkdir -p "$kiln_cache")
        export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$kiln_cache/triton}
        export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$kiln_cache/inductor}
        export TORCH_EXTENSIONS_DIR=${TORCH_EXTENSIONS_DIR:-$kiln_cache/extensions}
        export MIOPEN_USER_DB_PATH=${MIOPEN_USER_DB_PATH:-$kiln_cache/miopen}
        export MIOPEN_CUSTOM_CACHE_DIR=${MIOPEN_CUSTOM_CACHE_DIR:-$kiln_cache/miopen}
    fi
    if [[ -e $kiln_models/.torchkiln ]]; then
        local +x token=${XDG_CACHE_HOME:-$HOME/.cache}/huggingface/token
        # A new HF_HOME would hide the user's login.
        [[ $HF_HOME || ! -f $token ]] || export HF_TOKEN_PATH=${HF_TOKEN_PATH:-$token}
        export HF_HOME=${HF_HOME:-$kiln_models} HF_HUB_CACHE=${HF_HUB_CACHE:-$kiln_models/hub}
    fi
    if [[ $kiln_offline && (-e $HF_HUB_CACHE/.torchkiln || (-e $kiln_models/.torchkiln && $HF_HUB_CACHE == "$kiln_models/hub")) ]]; then
        export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
    fi
}

# Sets kiln_cache to this job's own folder on the node's disk.
kiln_find_node_cache() {
    kiln_fill_in "$kiln_local_dir" || kiln_filled=/tmp
    kiln_cache=$kiln_filled/torchkiln-$UID-${SLURM_JOB_ID:-$$}
}

# Sets kiln_filled to $1 with its $VARIABLES filled in. It fails if one of them is not set.
kiln_fill_in() {
    local +x rest=$1 variable='^([^$]*)\$\{?([A-Za-z_][A-Za-z0-9_]*)\}?(.*)$'
    kiln_filled=
    while [[ $rest =~ $variable ]]; do
        [[ ${!BASH_REMATCH[2]} ]] || return 1
        kiln_filled+=${BASH_REMATCH[1]}${!BASH_REMATCH[2]} rest=${BASH_REMATCH[3]}
    done
    kiln_filled+=$rest
}

# Fills kiln_sources, kiln_targets and kiln_modes with what the program must see, each folder before those inside it.
# The arguments are further folders, which this runtime does not mount by itself.
kiln_find_mounts() {
    local +x entry name part
    local -A sources=() modes=()
    for name in $(compgen -e); do
        [[ $name =~ $kiln_path_variables && ${!name} == /* ]] || continue
        part=${!name} # nothing can be mounted over a link in a folder that is mounted anyway
        while [[ $part == "${HOME:-/tmp}"/* || $part == /tmp/* || $part == "$PWD"/* ]]; do
            [[ ! -L $part ]] || export "$name=$(realpath -m -- "${!name}")"
            part=${part%/*}
        done
        set -- "$@" "${!name}"
    done
    for entry in "$@" "$kiln_cache"; do
        [[ -d $entry && $entry =~ $kiln_system_folders ]] || kiln_add_mount "$entry::rw" || true
    done
    for entry in "${kiln_node_mounts[@]}"; do ! kiln_fill_in "$entry" || kiln_add_mount "$kiln_filled" || true; done
    for entry in "${kiln_mounts[@]}"; do kiln_add_mount "$entry" || true; done
    for entry in "${kiln_binds[@]}"; do
        kiln_add_mount "$entry" || kiln_fail 2 "${entry%:*:r[ow]} does not exist on $HOSTNAME, so it cannot be bound" \
            "correct the path; a folder that only some machines have goes in the binds of a site's profile"
    done
    kiln_sources=() kiln_targets=() kiln_modes=()
    while IFS= read -rd '' entry; do
        [[ ! $entry ]] || kiln_sources+=("${sources[$entry]}") kiln_targets+=("$entry") kiln_modes+=("${modes[$entry]}")
    done < <(printf '%s\0' "${!sources[@]}" | LC_ALL=C sort -z)
}

# Notes one mount for kiln_find_mounts, in place of an earlier one at its target. It fails if the source is missing.
kiln_add_mount() {
    local +x source=$1 target='' mode=rw parts='^(.*):([^:]*):(r[ow])$'
    [[ ! $1 =~ $parts ]] || source=${BASH_REMATCH[1]} target=${BASH_REMATCH[2]//$kiln_colon/:} mode=${BASH_REMATCH[3]}
    [[ -e $source ]] && sources[${target:-$source}]=$source modes[${target:-$source}]=$mode
}

# Fills kiln_volumes with SOURCE:TARGET[:ro] for each mount. It refuses a path that has one of the characters in $1.
kiln_find_volumes() {
    local +x n
    kiln_find_mounts "${@:2}"
    kiln_volumes=()
    for n in "${!kiln_sources[@]}"; do
        [[ ${kiln_sources[n]}${kiln_targets[n]} != *["$1"]* ]] || kiln_fail 2 \
            "${kiln_runtime#kiln_} cannot mount ${kiln_sources[n]}, as its path has one of the characters $1" "rename the folder"
        kiln_volumes+=("${kiln_sources[n]}:${kiln_targets[n]}")
        [[ ${kiln_modes[n]} == rw ]] || kiln_volumes[n]+=:ro
    done
}

kiln_require_data() {
    local +x file
    for file in "${kiln_data[@]}"; do
        [[ -r $file ]] || kiln_fail 2 "$file cannot be read on $HOSTNAME" "keep a pack on a disk that every node shares"
    done
}

# Replaces this process with the runtime. A dry run prints the environment, an empty word and the command instead.
kiln_launch() {
    [[ $kiln_dry_run ]] || exec "$@"
    env -0
    printf '%s\0' '' "$@"
    exit
}

# The ways in. A wrapper's is in wrapper.sh, and a job's in job.sh.

kiln_run() {
    kiln_prepare
    kiln_exec "$@"
}

# Runs a command, and afterwards removes the node's cache, unless that belongs to the job around it.
kiln_shell() {
    kiln_prepare
    kiln_find_node_cache
    [[ -e $kiln_cache ]] || trap 'rm -rf "$kiln_cache"' EXIT
    (kiln_exec "$@")
}

# Stops a wrapper or a kernel whose image is gone, or is older than the spec or the lock in the project $kiln_root.
# $kiln_checksums lists those files. After an edit that changes no package, the command $kiln_judge renews that list.
kiln_require_current_image() {
    [[ -e $kiln_image ]] || kiln_fail 2 "$kiln_image is gone" \
        "if the project has moved, repeat \`torchkiln wrap\` or \`torchkiln kernel\` there; otherwise: $kiln_rebuild"
    if [[ $kiln_checksums ]] && ! sha256sum --check --status "$kiln_checksums" 2>/dev/null; then
        (cd "$kiln_root" && "${kiln_judge[@]}") </dev/null &>/dev/null
        sha256sum --check --status "$kiln_checksums" 2>/dev/null ||
            kiln_fail 5 "$kiln_image is out of date: the spec or the lock has changed" "build it again: $kiln_rebuild"
    fi
}

# Starts a Jupyter kernel. $1 is its connection file, whose folder the kernel must see.
kiln_kernel() {
    kiln_require_current_image
    kiln_mounts+=("$(dirname -- "$1")::rw")
    kiln_run python -m ipykernel_launcher -f "$1"
}

# `module` comes from the login profile. It is read here because a function would make its declarations local.
if ((${#kiln_modules[@]})) && [[ $kiln_login || ! $(type -t module) ]]; then
    for kiln_profile in /etc/profile ~/.bash_profile ~/.bash_login ~/.profile; do
        [[ -r $kiln_profile ]] || continue
        # shellcheck source=/dev/null
        . "$kiln_profile" >/dev/null </dev/null
        [[ $kiln_profile == /etc/profile ]] || break
    done
fi
