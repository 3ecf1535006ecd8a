#!/bin/bash
#SBATCH --job-name=cu124
#SBATCH --open-mode=append
#SBATCH --partition=rtx
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --time=2:00:00
#SBATCH --chdir=/project
#SBATCH --output=/project/logs/cu124-%j.log
# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.
# shellcheck disable=SC1091,SC2016,SC2034
kiln_image=/project/out/builds/cu124-0.sif
kiln_machine=x86_64 kiln_gpu=nvidia
kiln_runtime=kiln_apptainer kiln_program=apptainer
kiln_modules=(tacc-apptainer) kiln_login=1
kiln_workdir=/project
kiln_mounts=(/scratch1/me /project /cache/huggingface)
kiln_node_mounts=('$WORK')
kiln_models=/cache/huggingface kiln_offline=1
kiln_local_dir=/tmp
kiln_name=cu124 kiln_logs=/project/logs kiln_origin=cu124-0.sif
kiln_doctor=(cuda)
kiln_nodes=1 kiln_gpus=4 kiln_step_options=(--nodes=1 --ntasks=1 --ntasks-per-node=1)
kiln_work=kiln_each
source /project/logs/.jobs/lib/HASH.sh || exit 3
kiln_job \
    'python a.py --lr 0.1' \
    'python b.py > '"'"'b out'"'"''
