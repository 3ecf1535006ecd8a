#!/bin/bash
#SBATCH --job-name=cu128
#SBATCH --open-mode=append
#SBATCH --partition=normal
#SBATCH --account=a
#SBATCH --nodes=1
#SBATCH --ntasks=4
#SBATCH --ntasks-per-node=4
#SBATCH --chdir=/project
#SBATCH --output=/project/logs/cu128-%j.log
# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.
# shellcheck disable=SC1091,SC2016,SC2034
kiln_image=/project/out/builds/cu128-0.sqsh
kiln_machine=aarch64 kiln_gpu=nvidia
kiln_runtime=kiln_pyxis
kiln_workdir=/project
kiln_mounts=(/scratch1/me /capstor /iopsstor /project /cache/huggingface)
kiln_site_env=(CUDA_CACHE_DISABLE=1 MPICH_GPU_SUPPORT_ENABLED=0)
kiln_models=/cache/huggingface kiln_offline=1
kiln_local_dir=/dev/shm
kiln_name=cu128 kiln_logs=/project/logs kiln_origin=cu128-0.sqsh
kiln_doctor=(cuda)
kiln_nodes=1 kiln_gpus=4 kiln_step_options=(--nodes=1 --ntasks=1 --ntasks-per-node=1)
kiln_work=kiln_command kiln_work_options=(--nodes=1 --ntasks=4 --ntasks-per-node=4) kiln_ranks=1
source /project/logs/.jobs/lib/HASH.sh || exit 3
kiln_job python train.py --note 'it'"'"'s $HOME'
