# shellcheck shell=bash disable=SC2016,SC2034,SC2154
# A job that a program has submitted from inside an image. Its own script is the work, and runs in that image.

# Runs the job. $1 is the script's name, $2 is its text, and the other arguments are its own.
kiln_submitted_job() {
    # The job that submitted this one may have left its own description.
    unset kiln_{images,tags,doctor,ranks,warn,requeues,mpi,own_ranks,work_options,sweep_line,early_signals,timer,cache}
    kiln_name=sbatch kiln_work=kiln_script kiln_script_name=$1 kiln_workdir='' kiln_origin=''
    kiln_nodes=${SLURM_JOB_NUM_NODES:-1} kiln_gpus=$SLURM_GPUS_ON_NODE kiln_watch=(${kiln_watch:+on=1})
    kiln_step_options=(--nodes="$kiln_nodes" --ntasks="$kiln_nodes" --ntasks-per-node=1)
    local +x log=$kiln_logs/sbatch-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}.log
    # The script has chosen its own files, so links lead `torchkiln logs` to them.
    ln -sfn "$(readlink /proc/$$/fd/1)" "$log"
    if [[ /proc/$$/fd/1 -ef /proc/$$/fd/2 ]]; then rm -f "$log.err"; else ln -sfn "$(readlink /proc/$$/fd/2)" "$log.err"; fi
    # Programs read those files, so they get none of the job's own lines, only its errors.
    exec 3>&1 >/dev/null
    kiln_job "${@:2}"
}

kiln_script() {
    local +x interpreter option
    (umask 077 && printf %s "$1" >"$kiln_state/script")
    read -r interpreter option <<<"${1#\#!}"
    (
        exec >&3 3>&-
        kiln_prepare_supervisor
        kiln_exec "${kiln_supervisor[@]}" "$interpreter" ${option:+"$option"} "$kiln_state/script" "${@:2}"
    ) &
    kiln_wait_for $!
}

# Serves `scontrol requeue` of this very job. A job from `submit` decides by itself, as it counts its requeues.
kiln_requeue_on_request() {
    trap '' TERM
    if [[ $kiln_work == kiln_script ]]; then kiln_requeue >/dev/null; else : >"$kiln_state/requeue"; fi
    [[ $kiln_work != kiln_script || $(<"$kiln_state/ending") == REQUEUED ]]
    exit
}
