#!/bin/bash
#SBATCH --job-name=cu121
#SBATCH --open-mode=append
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --gres=gpu:1
#SBATCH --mem=64G
#SBATCH --dependency=afterok:12
#SBATCH --kill-on-invalid-dep=yes
#SBATCH --chdir=/project
#SBATCH --output=/project/logs/cu121-%j.log
# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.
# shellcheck disable=SC1091,SC2016,SC2034
kiln_image=/project/out/builds/cu121-0.sif
kiln_machine=x86_64 kiln_gpu=nvidia
kiln_runtime=kiln_apptainer
kiln_workdir=/project
kiln_mounts=(/project /cache/huggingface)
kiln_models=/cache/huggingface kiln_offline=1
kiln_local_dir=/tmp
kiln_name=cu121 kiln_logs=/project/logs kiln_origin=cu121-0.sif
kiln_doctor=(cuda)
kiln_nodes=1 kiln_gpus=1 kiln_step_options=(--nodes=1 --ntasks=1 --ntasks-per-node=1 --cpus-per-task=16 --gres=gpu:1)
kiln_work=kiln_command kiln_watch=(on=1 cpus=16)
source /project/logs/.jobs/lib/HASH.sh || exit 3
kiln_job python train.py --note 'it'"'"'s $HOME'
