#!/bin/bash
#SBATCH --job-name=cu126
#SBATCH --open-mode=append
#SBATCH --partition=boost_usr_prod
#SBATCH --account=a
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --time=24:00:00
#SBATCH --array=0-1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --chdir=/project
#SBATCH --output=/project/logs/cu126-%A_%a.log
# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.
# shellcheck disable=SC1091,SC2016,SC2034
kiln_image=/project/out/builds/cu126-0.sif
kiln_machine=x86_64 kiln_gpu=nvidia
kiln_runtime=kiln_apptainer kiln_program=singularity
kiln_workdir=/project
kiln_mounts=(/leonardo_work /leonardo_scratch /project /cache/huggingface)
kiln_site_env=(HF_HUB_OFFLINE=1 WANDB_MODE=offline)
kiln_models=/cache/huggingface kiln_offline=1
kiln_local_dir=/tmp
kiln_name=cu126 kiln_logs=/project/logs kiln_origin=cu126-0.sif
kiln_doctor=(cuda)
kiln_nodes=1 kiln_gpus=1 kiln_step_options=(--nodes=1 --ntasks=1 --ntasks-per-node=1 --cpus-per-task=8 --gres=gpu:1)
kiln_warn=120 kiln_requeues=3
kiln_work=kiln_line
source /project/logs/.jobs/lib/HASH.sh || exit 3
kiln_job \
    'python a.py' \
    'python b.py'
