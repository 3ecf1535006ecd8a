# shellcheck shell=sh disable=SC2015,SC2016,SC2030,SC2031,SC2086,SC2154
# The functions that a converted definition calls. Each goes only into the sections that use it, and a line that
# ends in `#: FEATURE` only into those that need that feature. helpers.py says which do.

kiln_begin() {
    set +x; umask 022; cd / || exit; kiln_path=$PATH:/usr/sbin:/usr/bin:/sbin:/bin
    unset APPTAINER_BIND SINGULARITY_BIND HOME OLDPWD PROMPT_COMMAND PS1 TERM; [ "${LANG:-}" != C ] || unset LANG
    [ -n "${FAKEROOTKEY:-}" ] || { LD_LIBRARY_PATH=${LD_LIBRARY_PATH%/.singularity.d/libs}; LD_LIBRARY_PATH=${LD_LIBRARY_PATH%:}; }
    [ -n "$LD_LIBRARY_PATH" ] || unset LD_LIBRARY_PATH
    kiln_fakeroot=${FAKEROOTKEY:+${LD_LIBRARY_PATH:-}} #: library path
    # These two are the host's, and a step that cleans them would delete your files.
    for kiln in /var/tmp /tmp; do while kiln_is_mounted $kiln; do PATH=$kiln_path umount -l $kiln || exit; done; done
    kiln=/.kiln; (PATH=$kiln_path; mkdir -p $kiln; for link in /environment /singularity; do [ ! -L $link ] || rm $link; done) #: parking
    kiln_one_id #: one id
}

kiln_is_mounted() ( cd -P "$1" 2>/dev/null && while read -r _ _ _ _ at _; do [ "$at" != "$PWD" ] || exit 0; done </proc/self/mountinfo; exit 1 )

kiln_step() { kiln_step=$*; trap '[ $? = 0 ] || printf "error: this step failed: %.200s\n" "$kiln_step" >&2' EXIT; }

kiln_fail() { echo "error: $*" >&2; exit 1; }

# With one mapped id, files cannot be given to others. As in rootless builders, those calls then succeed and do nothing.
kiln_one_id() {
    (PATH=$kiln_path; : >/.kiln-probe; chown 1:1 /.kiln-probe 2>/dev/null; set -- $?; rm /.kiln-probe; exit $1) && return
    echo "warning: only one user id is mapped (see /etc/subuid), so all files stay root's" >&2
    kiln_prefix='chown() { command chown "$@" 2>/dev/null || :; }; chgrp() { command chgrp "$@" 2>/dev/null || :; }; '
    kiln_perl=$(PATH=$kiln_path command -v perl) || return 0
    kiln_prefix='' kiln_calls='157 92 93 94 260 105 106 113 114 116 117 119' # prctl, the chowns, and the calls that set ids
    [ "$(PATH=$kiln_path uname -m)" != aarch64 ] || kiln_calls='167 54 55 143 144 145 146 147 149 159'
    kiln_filter='($prctl, @calls) = split " ", shift; $rules = pack "(SCCL)*", 32,0,0,0, map((21,0,1,$_, 6,0,0,0x50000), @calls), 6,0,0,0x7fff0000;
        syscall $prctl + 0, 22, 2, $program = pack "Sx6P", length($rules) / 8, $rules; exec { $ARGV[0] } @ARGV; die "$ARGV[0]: $!\n"'
    echo 'APT::Sandbox::User "root";' >/.singularity.d/apt.conf; export APT_CONFIG="${APT_CONFIG:-/.singularity.d/apt.conf}"
}

run() (
    kiln_step "$@"; shift; PATH=$kiln_path mkdir -p "$PWD"; cd "$PWD" || exit
    kiln_home=$(kiln_identify "${kiln_user:-0}" && echo "$home") kiln_as=$([ -z "$kiln_user" ] || kiln_become "$kiln_user") #: user
    [ -z "$kiln_fakeroot" ] || export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$kiln_fakeroot" #: library path
    case $#$1$2 in 3*/sh-c | 3*/bash-c) set -- "$1" -c "$kiln_prefix$3" ;; esac #: one id
    [ -z "$kiln_perl" ] || set -- env PERL_BADLANG=0 "$kiln_perl" -e "$kiln_filter" "$kiln_calls" "$@" #: one id
    [ -z "$kiln_unshare" ] || kiln_as="$kiln_unshare -n $kiln_as" #: no network
    export HOME="${HOME-${kiln_home:-/root}}"; $kiln_as "$@" </dev/null
)

kiln_no_network() { kiln_unshare=$(PATH=$kiln_path command -v unshare) || kiln_fail "$1: --network=none needs unshare in the image; install util-linux, or drop the option"; }

workdir() { (kiln_step "$@"; kiln_folder "$2" "$kiln_user"); cd "$2" || exit; }

kiln_folder() (
    new=$(kiln_first_new "$1") #: owner
    PATH=$kiln_path mkdir -p "$1"
    [ -z "$new" ] || [ -z "${2:-}" ] || PATH=$kiln_path kiln_chown "$2" "$new" #: owner
)

kiln_first_new() ( path=${1%/} new=''; while [ -n "$path" ] && [ ! -e "$path" ] && [ "$new" != "$path" ]; do new=$path path=${path%/*}; done; printf %s "$new" )

# Sets uid, gid, name and home from USER[:GROUP], as the image's own files define them.
kiln_identify() {
    name='' uid=${1%%:*} gid=0 home=/
    [ ! -r "$kiln_root"/etc/passwd ] || while IFS=: read -r kiln_1 _ kiln_3 kiln_4 _ kiln_6 _; do
        case $name:$uid in ":$kiln_1" | ":$kiln_3") name=$kiln_1 uid=$kiln_3 gid=$kiln_4 home=$kiln_6 ;; esac
    done <"$kiln_root"/etc/passwd
    case $1 in *:*) gid=${1#*:} ;; esac
    [ ! -r "$kiln_root"/etc/group ] || while IFS=: read -r kiln_1 _ kiln_3 _; do [ "$kiln_1" != "$gid" ] || gid=$kiln_3; done <"$kiln_root"/etc/group
    case $uid$gid in *[!0-9]*) kiln_fail "the image has no user or group $1" ;; esac
}

kiln_become() (
    PATH=$kiln_path; kiln_identify "$1"; case $name/$1 in /* | *:*) who=$uid:$gid groups=clear ;; *) who=$name groups=init ;; esac
    for way in "chroot --userspec=$who --skip-chdir /" "setpriv --reuid=$uid --regid=$gid --$groups-groups" "nsenter -S $uid -G $gid"; do
        [ "$($way env id -u 2>/dev/null)" != "$uid" ] || { echo "$(command -v "${way%% *}") ${way#* } env"; exit; }
    done
    echo "warning: cannot become $1, so root runs this step; switching needs several mapped ids (/etc/subuid)" >&2
)

kiln_chown() (
    case $1 in *:* | *[!0-9]*) kiln_identify "$1" ;; *) kiln_identify "$1:$1" ;; esac
    chown "${3:--hR}" "$uid:$gid" "$2" 2>/dev/null || echo "warning: $2 stays root's: $1 is not a mapped id" >&2
)

# Brings files of the context into the image, where they wait for their step.
park() (
    for path; do
        case $path/ in */./* | */../*) continue ;; esac; [ -e "$path" ] || [ -L "$path" ] || continue
        real=./$(realpath -m --relative-base=. "$path"); [ -L "$path" ] && [ -e "$real" ] || real=$path
        find "$path" "$real" -regextype posix-extended -samefile "$kiln_root"/.. -prune -o ! -path . IGNORED -o -print0 >"$kiln"/list
        kiln_transfer "$kiln"/context --no-same-owner
    done
)

kiln_transfer() { mkdir -p "$1"; sort -zu "$kiln"/list | { tar --null --no-recursion -T - -cf - || rm "$kiln"/list; } | tar -xpf - --numeric-owner $2 -C "$1"; [ -e "$kiln"/list ]; }

# For --parents and --exclude: takes what passes find's tests from one folder to another.
kiln_select() ( to=$2; mkdir -p "$1"; cd "$1" || exit; shift 2; find . -regextype posix-extended ! -path . "$@" -print0 >"$kiln"/list; kiln_transfer "$to" )

# As in Docker, a folder's contents are merged into the destination, which comes last.
copy() (
    kiln_step "$@"; shift; PATH=$kiln_path owner='' mode=''; for target; do :; done; target=$kiln_root$target
    while source=$1; shift; [ $# -gt 0 ]; do
        case $source in --chown=*) owner=${source#*=}; continue ;; esac #: owner
        case $source in --chmod=*) mode=${source#*=}; continue ;; esac #: mode
        case $source in --unpack) unpack=yes; continue ;; esac #: unpack
        [ -z "$unpack" ] || [ ! -f "$source" ] || [ ! -d "$kiln/unpacked${source#"$kiln"}" ] || source=$kiln/unpacked${source#"$kiln"} #: unpack
        case $source/ in */./* | */../*) continue ;; *[*?[]*) [ -e "$source" ] || continue ;; esac #: pattern
        [ ! -d "$source" ] || { kiln_folder "$target" "$owner"; kiln_merge "$source"/. "$target"; continue; }
        file=$target; [ ! -d "$file" ] && [ "${file%/}" = "$file" ] || file=${file%/}/${source##*/}
        [ -n "$kiln_root" ] || [ ! -L "$file" ] || file=$(readlink -f "$file" || echo "$file")
        kiln_folder "${file%/*}/" "$owner"; kiln_merge "$(readlink -f "$source" || echo "$source")" "$file"
    done
)

kiln_merge() (
    if [ ! -d "$1" ] || [ -L "$1" ] || [ ! -d "$2" ]; then
        rm -f "$2"; cp -a "$1" "$2"
        [ -z "$owner" ] || kiln_chown "$owner" "$2" #: owner
        [ -z "$mode" ] || [ -L "$2" ] || chmod -R "$mode" "$2" #: mode
    else
        [ "${1%/.}" != "$1" ] || [ -z "$owner" ] || kiln_chown "$owner" "$2"/ -h #: owner
        [ "${1%/.}" != "$1" ] || [ -z "$mode" ] || chmod "$mode" "$2" #: mode
        for each in "$1"/* "$1"/.[!.]* "$1"/..?*; do [ ! -e "$each" ] && [ ! -L "$each" ] || kiln_merge "$each" "${2%/}/${each##*/}"; done
    fi
)

kiln_write() ( PATH=$kiln_path; mkdir -p "${1%/*}"; printf %s "$2" >"$1"; chmod "${3:-644}" "$1" )

# ADD unpacks a tar archive, whatever its name.
kiln_unpack() (
    for file; do
        [ -f "$file" ] && [ -n "$(tar -tf "$file" 2>/dev/null | head -n 1)" ] || continue
        folder=$kiln/unpacked${file#"$kiln"}; mkdir -p "$folder"
        tar -xpf "$file" --numeric-owner -C "$folder" 2>/dev/null || tar -xpf "$file" --no-same-owner -C "$folder"
    done
)

kiln_download() (
    kiln_step "$@"; shift; mkdir -p "${1%/*}"
    if command -v curl >/dev/null; then curl -fsSL --retry 3 -o "$1" "$2"; else wget -q -O "$1" "$2"; fi; chmod 600 "$1"
    [ -z "$3" ] || [ "$(sha256sum <"$1")" = "$3  -" ] || kiln_fail "$2 does not match its checksum"
)

kiln_park_secret() { [ -z "$1" ] || install -D -m 400 "$1" "$2"; }

# Removes what Apptainer added to another stage's root.
kiln_strip() ( cd "$1" && rm -rf .singularity.d .exec .run .shell .test environment singularity dev proc sys etc/hosts etc/resolv.conf )

# Mounts for one step. kiln_unmount undoes it, and removes a mount point that had to be made.
kiln_mount() {
    kiln_new=$(kiln_first_new "$2"); kiln_mounts=$(printf '%s\n%s\n%s' "$2" "${kiln_new:--}" "${kiln_mounts:-}")
    (PATH=$kiln_path; if [ -d "$1" ]; then mkdir -p "$2"; elif [ ! -e "$2" ]; then mkdir -p "${2%/*}/"; touch "$2"; fi; mount --bind "$1" "$2")
}

kiln_unmount() (
    PATH=$kiln_path; printf '%s\n' "${kiln_mounts:-}" | while IFS= read -r point && IFS= read -r new; do
        umount -l "$point"; [ "$new" = - ] || [ -d "$point" ] || rm "$point"
        while [ "$new" != - ] && [ ${#point} -ge ${#new} ]; do rmdir "$point" 2>/dev/null || :; point=${point%/*}; done
    done
)

# A copy is mounted, so that what the step writes there is lost, as it is in Docker.
kiln_mount_copy() { (PATH=$kiln_path; cp -a "$(readlink -f "$1")" "$2"); kiln_mount "$2" "$3"; }

kiln_mount_folder() { (PATH=$kiln_path; mkdir -p "$1"; chmod "$3" "$1"; [ "$4" = 0:0 ] || chown "$4" "$1" || :); kiln_mount "$1" "$2"; }

kiln_mount_secret() { [ "$3" = 0:0 ] || PATH=$kiln_path chown "$3" "$1" || :; kiln_mount "$1" "$2"; }

# Apptainer may mount the caller's home over this one, so its files get a second name.
kiln_keep_home() (
    PATH=$kiln_path home=/root
    kiln_identify "${kiln_user:-0}" #: user
    home=${HOME:-$home}; [ -d "$home" ] && [ "$home" != / ] || exit 0
    chmod a+rx "$home"; cp -al "$home"/. /.home; ln -s "$home" /.singularity.d/home
)
