#!/bin/bash
# Starts a coordinator on the first node and a worker for each Slurm task, and then runs your client:
#
#   sbatch --nodes=4 --ntasks-per-node=2 deploy/slurm.sbatch python train.py
#
# In the client, call eagerly.connect(wait_for={"worker": int(os.environ["SLURM_NTASKS"])}). A token protects the job,
# but the traffic is not encrypted. On a shared network, replace --insecure with --tls-cert and --tls-key.
#SBATCH --job-name=eagerly
#SBATCH --ntasks-per-node=1
set -euo pipefail

# The ports are derived from the job's id, because two jobs may share a node.
export EAGERLY_PORT=$((20001 + SLURM_JOB_ID % 100 * 100))
export EAGERLY_COORDINATOR="$SLURMD_NODENAME:$((EAGERLY_PORT - 1))"
export EAGERLY_RUN="slurm-$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}"
EAGERLY_TOKEN=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
export EAGERLY_TOKEN

eagerly coordinator --listen "0.0.0.0:$((EAGERLY_PORT - 1))" --state memory --insecure &
coordinator=$!
srun --distribution=block --kill-on-bad-exit=0 eagerly worker --insecure &
workers=$!
trap 'kill "$workers" "$coordinator"; wait' EXIT

"$@"
