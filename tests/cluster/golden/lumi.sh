#!/bin/bash
#SBATCH --job-name=rocm6.2
#SBATCH --open-mode=append
#SBATCH --partition=small-g
#SBATCH --account=project_1
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=14
#SBATCH --gpus-per-node=2
#SBATCH --time=1:00:00
#SBATCH --chdir=/project
#SBATCH --output=/project/logs/rocm6.2-%j.log
# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.
# shellcheck disable=SC1091,SC2016,SC2034
kiln_image=/project/out/builds/rocm6.2-0.sif
kiln_machine=x86_64 kiln_gpu=amd
kiln_runtime=kiln_apptainer kiln_program=singularity
kiln_workdir=/project
kiln_mounts=(/scratch/project_1 /project /cache/huggingface)
kiln_models=/cache/huggingface kiln_offline=1
kiln_local_dir=/tmp
kiln_name=rocm6.2 kiln_logs=/project/logs kiln_origin=rocm6.2-0.sif
kiln_doctor=(cuda)
kiln_nodes=1 kiln_gpus=2 kiln_step_options=(--nodes=1 --ntasks=1 --ntasks-per-node=1 --cpus-per-task=14 --gpus-per-node=2)
kiln_work=kiln_each
source /project/logs/.jobs/lib/HASH.sh || exit 3
kiln_job \
    'python a.py' \
    'python b.py'
