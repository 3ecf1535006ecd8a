#!/bin/bash
#SBATCH --job-name=cu126
#SBATCH --open-mode=append
#SBATCH --partition=gpu
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gres=gpu:h200:1
#SBATCH --mem=32G
#SBATCH --time=2:00:00
#SBATCH --chdir=/project
#SBATCH --output=/project/logs/cu126-%j.log
# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.
# shellcheck disable=SC1091,SC2016,SC2034
kiln_image=/project/out/builds/cu126-0.sif
kiln_machine=x86_64 kiln_gpu=nvidia
kiln_runtime=kiln_apptainer kiln_program=apptainer
kiln_workdir=/project
kiln_mounts=(/projects /scratch /project /cache/huggingface)
kiln_models=/cache/huggingface kiln_offline=1
kiln_local_dir=/tmp
kiln_name=cu126 kiln_logs=/project/logs kiln_origin=cu126-0.sif
kiln_doctor=(cuda)
kiln_nodes=1 kiln_gpus=1 kiln_step_options=(--nodes=1 --ntasks=1 --ntasks-per-node=1 --gres=gpu:h200:1)
kiln_work=kiln_command
source /project/logs/.jobs/lib/HASH.sh || exit 3
kiln_job python train.py --note 'it'"'"'s $HOME'
