# shellcheck shell=bash disable=SC2016,SC2064
# What sbatch, squeue and the others are inside an image. It runs under the image's own sh, so it keeps to POSIX.
#
# A call is a folder in the channel. The files `words` and `variables` say what to run. The pipes `in`, `out`, `err`
# and `signals` carry those, and `replies` carries the word "input" if the command reads any, and then its exit code.

# Has the host run the command $2 with the other arguments, through the channel $1.
kiln_call_slurm() {
    kiln_channel=$1 kiln_input=''
    shift
    if ! kiln_call=$(mktemp -d "$kiln_channel/call.XXXXXX" 2>/dev/null); then
        echo "$1: error: the program that started this image has ended, so Slurm cannot be reached" >&2
        exit 3
    fi
    mkfifo "$kiln_call/in" "$kiln_call/out" "$kiln_call/err" "$kiln_call/signals" "$kiln_call/replies" || exit 3
    printf '%s\0' "$(pwd -P)" "$@" >"$kiln_call/words"
    cat /proc/self/environ >"$kiln_call/variables"
    trap '' HUP INT TERM USR1 USR2
    cat "$kiln_call/out" &
    kiln_output=$!
    cat "$kiln_call/err" >&2 &
    kiln_errors=$!
    echo >"$kiln_call/ready"
    echo 7<>"$kiln_channel/bell" >&7
    exec 8>"$kiln_call/signals" 9<"$kiln_call/replies"
    for kiln_signal in HUP INT TERM USR1 USR2; do trap "kiln_signal=1; echo $kiln_signal >&8" "$kiln_signal"; done
    trap : PIPE
    while kiln_signal='' && { read -r kiln_reply <&9 || [ -n "$kiln_signal" ]; }; do
        case $kiln_reply in
        input)
            { cat <&7 >"$kiln_call/in" 7<&- 8>&- 9<&- & } 7<&0
            kiln_input=$!
            ;;
        [0-9]*) break ;;
        esac
    done
    [ -z "$kiln_input" ] || kill "$kiln_input" 2>/dev/null
    wait "$kiln_output" "$kiln_errors"
    rm -rf "$kiln_call"
    exit "${kiln_reply:-3}"
}
