# shellcheck shell=sh disable=SC2030,SC2031,SC2154
# The functions that a converted definition calls. Each goes only into the sections that use it.

# Copies these paths of the build context into the image, to wait for their turn.
kiln_park() (
    for path; do
        case $path in */. | */..) continue ;; esac
        [ -e "$path" ] || [ -L "$path" ] || continue
        real=./$(realpath -m --relative-base=. "$path")
        [ -L "$path" ] && [ -e "$real" ] || real=$path
        find "$path" "$real" -regextype posix-extended -samefile "$kiln_root"/.. -prune -o ! -path . IGNORED \
            -o -print0 >"$kiln"/list
        sort -zu "$kiln"/list | { tar --null --no-recursion -T - -cf - || touch "$kiln"/failed; } |
            tar -xpf - --no-same-owner -C "$kiln"/context
        [ ! -e "$kiln"/failed ]
    done
)

# ADD unpacks a tar archive, whatever its name.
kiln_unpack() (
    for file; do
        if [ -f "$file" ] && [ -n "$(tar -tf "$file" 2>/dev/null | head -n 1)" ]; then
            folder=$kiln/unpacked${file#"$kiln"}
            mkdir -p "$folder"
            tar -xpf "$file" --numeric-owner -C "$folder" 2>/dev/null || tar -xpf "$file" --no-same-owner -C "$folder"
        fi
    done
)

kiln_download() (
    mkdir -p "${1%/*}"
    if command -v curl >/dev/null; then curl -fsSL --retry 3 -o "$1" "$2"; else wget -q -O "$1" "$2"; fi
    chmod 600 "$1"
    [ -z "$3" ] || [ "$(sha256sum <"$1")" = "$3  -" ] || kiln_fail "$2 does not match its checksum"
)

kiln_park_secret() (
    [ -z "$1" ] || install -D -m 400 "$1" "$2"
)

# Removes what Apptainer added to another stage's root.
kiln_strip() (
    cd "$1" || exit
    rm -rf .singularity.d .exec .run .shell .test environment singularity dev proc sys etc/hosts etc/resolv.conf
)

kiln_fail() {
    echo "error: $*" >&2
    exit 1
}

# Makes this section more like a step of `docker build`.
kiln_begin() {
    umask 022
    # These are the host's, and writable: a step that cleans /tmp would delete the user's files.
    for kiln_shared in /var/tmp /tmp; do
        while kiln_is_mounted $kiln_shared; do
            PATH=$kiln_path umount -l $kiln_shared ||
                kiln_fail "cannot detach the host's $kiln_shared; that needs umount in the image, and user namespaces"
        done
    done
    unset APPTAINER_BIND SINGULARITY_BIND HOME PROMPT_COMMAND PS1 TERM
    [ "${LANG:-}" != C ] || unset LANG
    if [ -z "${FAKEROOTKEY:-}" ]; then
        LD_LIBRARY_PATH=${LD_LIBRARY_PATH%/.singularity.d/libs}
        LD_LIBRARY_PATH=${LD_LIBRARY_PATH%:}
        [ -n "$LD_LIBRARY_PATH" ] || unset LD_LIBRARY_PATH
    fi
    kiln_fakeroot=${FAKEROOTKEY:+${LD_LIBRARY_PATH:-}}
    kiln_cwd=/
    (
        PATH=$kiln_path
        mkdir -p "$kiln"
        # Apptainer's leftovers from version 2 would be in the way of a COPY to these names.
        for link in /environment /singularity; do [ ! -L $link ] || rm $link; done
    )
}

kiln_is_mounted() (
    real=$(cd "$1" 2>/dev/null && pwd -P) || exit 1
    while read -r _ _ _ _ point _; do
        [ "$point" != "$real" ] || exit 0
    done </proc/self/mountinfo
    exit 1
)

kiln_end() {
    PATH=$kiln_path rm -rf "$kiln"
}

# Sets uid, gid, name and home from USER[:GROUP], as the image's own files define them.
kiln_identify() {
    name='' uid=${1%%:*} gid=0 home=/
    if [ -r "$kiln_root"/etc/passwd ]; then
        while IFS=: read -r kiln_1 _ kiln_3 kiln_4 _ kiln_6 _; do
            if [ -z "$name" ] && { [ "$kiln_1" = "$uid" ] || [ "$kiln_3" = "$uid" ]; }; then
                name=$kiln_1 uid=$kiln_3 gid=$kiln_4 home=$kiln_6
            fi
        done <"$kiln_root"/etc/passwd
    fi
    case $1 in *:*) gid=${1#*:} ;; esac
    if [ -r "$kiln_root"/etc/group ]; then
        while IFS=: read -r kiln_1 _ kiln_3 _; do
            [ "$kiln_1" != "$gid" ] || gid=$kiln_3
        done <"$kiln_root"/etc/group
    fi
    case $uid$gid in *[!0-9]*) kiln_fail "the image has no user or group $1" ;; esac
}

# Prints a command that becomes this user, or nothing if none of them can.
kiln_become() (
    PATH=$kiln_path
    kiln_identify "$1"
    case $1 in *:*) who=$uid:$gid ;; *) who=${name:-$uid:$gid} ;; esac
    for way in "chroot --userspec=$who --skip-chdir / env" "setpriv --reuid=$uid --regid=$gid --clear-groups env" \
        "nsenter -S $uid -G $gid env"; do
        if [ "$($way id -u 2>/dev/null)" = "$uid" ]; then
            echo "$(command -v "${way%% *}") ${way#* }"
            exit
        fi
    done
    echo "warning: cannot become $1, so root runs this step; switching needs several mapped ids (/etc/subuid)" >&2
)

kiln_run() (
    kiln_folder "$kiln_cwd" # an earlier step may have removed it
    cd "$kiln_cwd" || exit
    kiln_home=$(kiln_identify "${kiln_user:-0}" && echo "$home")
    export HOME="${HOME-$kiln_home}"
    [ -z "$kiln_fakeroot" ] || export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$kiln_fakeroot"
    kiln_way=$([ -z "$kiln_user" ] || kiln_become "$kiln_user")
    # shellcheck disable=SC2086
    exec $kiln_way "$@" </dev/null
)

# Gives files to USER[:GROUP]. A lone user stands for the group of the same number or name.
kiln_chown() (
    case $1 in *:* | *[!0-9]*) kiln_identify "$1" ;; *) kiln_identify "$1:$1" ;; esac
    chown "${3:--hR}" "$uid:$gid" "$2" 2>/dev/null || echo "warning: $2 stays root's: $1 is not a mapped id" >&2
)

# Makes a folder; with an owner, that user gets the parts that are new.
kiln_folder() (
    PATH=$kiln_path
    new=$(kiln_first_new "$1")
    mkdir -p "$1"
    [ -z "$new" ] || [ -z "${2:-}" ] || kiln_chown "$2" "$new"
)

kiln_first_new() (
    path=${1%/} new=''
    while [ -n "$path" ] && [ ! -e "$path" ]; do
        new=$path path=${path%/*}
        [ "$new" != "$path" ] || break
    done
    printf %s "$new"
)

kiln_workdir() {
    kiln_folder "$1" "$kiln_user"
    kiln_cwd=$1
}

kiln_write() (
    PATH=$kiln_path
    mkdir -p "${1%/*}"
    printf %s "$2" >"$1"
    chmod "${3:-644}" "$1"
)

# COPY: a folder's contents are merged into the destination, which is the last argument.
kiln_copy() (
    PATH=$kiln_path owner='' mode='' unpack=''
    for target; do :; done
    target=$kiln_root$target
    while [ $# -gt 1 ]; do
        source=$1
        shift
        case $source in
        --chown=*) owner=${source#*=} && continue ;;
        --chmod=*) mode=${source#*=} && continue ;;
        --unpack) unpack=yes && continue ;;
        */. | */..) continue ;;
        esac
        unpacked=$kiln/unpacked${source#"$kiln"}
        [ -z "$unpack" ] || [ ! -f "$source" ] || [ ! -d "$unpacked" ] || source=$unpacked
        if [ -d "$source" ]; then
            kiln_folder "$target" "$owner"
            kiln_merge "$source"/. "$target"
        elif [ -e "$source" ]; then
            case $target in */) into=yes ;; *) into='' ;; esac
            if [ -n "$into" ] || [ -d "$target" ]; then file=${target%/}/${source##*/}; else file=$target; fi
            [ -n "$kiln_root" ] || [ ! -L "$file" ] || file=$(readlink -f "$file" || echo "$file")
            kiln_folder "${file%/*}/" "$owner"
            kiln_merge "$(readlink -f "$source")" "$file"
        else
            case $source in *[*?[]*) ;; *) kiln_fail "${source#"$kiln"/*/} is not there to copy" ;; esac
        fi
    done
)

kiln_merge() (
    if [ -d "$1" ] && [ ! -L "$1" ] && [ -d "$2" ]; then
        case $1 in */.) ;; *) # the destination itself keeps its owner and mode
            [ -z "$owner" ] || kiln_chown "$owner" "$2"/ -h
            [ -z "$mode" ] || chmod "$mode" "$2"
            ;;
        esac
        for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
            if [ -e "$entry" ] || [ -L "$entry" ]; then kiln_merge "$entry" "${2%/}/${entry##*/}"; fi
        done
    else
        rm -f "$2"
        cp -a "$1" "$2"
        [ -z "$owner" ] || kiln_chown "$owner" "$2"
        [ -z "$mode" ] || [ -L "$2" ] || chmod -R "$mode" "$2"
    fi
)

# Mounts for one RUN. kiln_unmount undoes it, and removes a mount point that had to be made.
kiln_mount() {
    kiln_new=$(kiln_first_new "$2")
    (
        PATH=$kiln_path
        if [ -d "$1" ]; then mkdir -p "$2"; elif [ ! -e "$2" ]; then mkdir -p "${2%/*}/" && touch "$2"; fi
        mount --bind "$1" "$2"
    )
    kiln_mounts=$(printf '%s\n%s\n%s' "$2" "${kiln_new:--}" "${kiln_mounts:-}")
}

kiln_unmount() (
    PATH=$kiln_path
    printf '%s\n' "${kiln_mounts:-}" | while IFS= read -r point && IFS= read -r new; do
        umount -l "$point"
        [ "$new" = - ] || [ -d "$point" ] || rm "$point"
        while [ "$new" != - ] && [ ${#point} -ge ${#new} ]; do
            rmdir "$point" 2>/dev/null || :
            point=${point%/*}
        done
    done
)

# A copy is mounted, so that what the step writes there is lost, as it is in Docker.
kiln_mount_copy() {
    (PATH=$kiln_path && cp -a "$(readlink -f "$1")" "$2")
    kiln_mount "$2" "$3"
}

kiln_mount_folder() {
    (PATH=$kiln_path && mkdir -p "$1" && chmod "$3" "$1" && kiln_chown "$4" "$1")
    kiln_mount "$1" "$2"
}

kiln_mount_secret() {
    (PATH=$kiln_path && kiln_chown "$3" "$1")
    kiln_mount "$1" "$2"
}
