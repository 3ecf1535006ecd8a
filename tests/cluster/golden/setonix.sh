#!/bin/bash
#SBATCH --job-name=rocm6.4
#SBATCH --open-mode=append
#SBATCH --partition=gpu
#SBATCH --account=pawsey1-gpu
#SBATCH --nodes=2
#SBATCH --gres=gpu:8
#SBATCH --time=1:00:00
#SBATCH --chdir=/project
#SBATCH --output=/project/logs/rocm6.4-%j.log
# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.
# shellcheck disable=SC1091,SC2016,SC2034
kiln_image=/project/out/builds/rocm6.4-0.sif
kiln_machine=x86_64 kiln_gpu=amd
kiln_runtime=kiln_apptainer kiln_program=singularity
kiln_modules=(singularity/4.1.0-slurm) kiln_login=1
kiln_workdir=/project
kiln_mounts=(/project /cache/huggingface)
kiln_models=/cache/huggingface kiln_offline=1
kiln_local_dir=/tmp
kiln_name=rocm6.4 kiln_logs=/project/logs kiln_origin=rocm6.4-0.sif
kiln_doctor=(cuda)
kiln_nodes=2 kiln_gpus=8 kiln_step_options=(--nodes=2 --ntasks=2 --ntasks-per-node=1 --cpus-per-task=64 --gres=gpu:8)
kiln_work=kiln_distributed kiln_ranks=1
source /project/logs/.jobs/lib/HASH.sh || exit 3
kiln_job train.py --note 'it'"'"'s $HOME'
