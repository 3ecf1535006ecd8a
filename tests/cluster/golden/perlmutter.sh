#!/bin/bash
#SBATCH --job-name=cu128
#SBATCH --open-mode=append
#SBATCH --qos=regular
#SBATCH --constraint=gpu
#SBATCH --account=m1_g
#SBATCH --nodes=2
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=128
#SBATCH --gpus-per-node=4
#SBATCH --time=1:00:00
#SBATCH --chdir=/project
#SBATCH --output=/project/logs/cu128-%j.log
# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.
# shellcheck disable=SC1091,SC2016,SC2034
kiln_image=/project/out/builds/cu128-0.oci.tar kiln_tag=torchkiln/cu128:0
kiln_machine=x86_64 kiln_gpu=nvidia
kiln_runtime=kiln_podman kiln_program=podman-hpc kiln_options=(--nccl)
kiln_workdir=/project
kiln_mounts=(/global/cfs /pscratch /project /cache/huggingface)
kiln_models=/cache/huggingface kiln_offline=1
kiln_local_dir=/tmp
kiln_name=cu128 kiln_logs=/project/logs kiln_origin=cu128-0.oci.tar
kiln_doctor=(cuda)
kiln_nodes=2 kiln_gpus=4 kiln_step_options=(--nodes=2 --ntasks=2 --ntasks-per-node=1 --cpus-per-task=128 --gpus-per-node=4)
kiln_work=kiln_distributed kiln_ranks=1
source /project/logs/.jobs/lib/HASH.sh || exit 3
kiln_job train.py --note 'it'"'"'s $HOME'
