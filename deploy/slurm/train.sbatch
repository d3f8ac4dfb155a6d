#!/bin/bash
# Trains under hvd-debug, and leaves a bundle before the time limit:
#
#     sbatch train.sbatch python train.py
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=04:00:00
# Signal this shell alone (B:), two to three minutes before the limit.
#SBATCH --signal=B:USR1@120

trap 'hvd-debug bundle --job "slurm:$SLURM_JOB_ID" -o "hvd-debug-$SLURM_JOB_ID-time-limit.zip"' USR1

# A hang is reported, with a bundle, as soon as it is seen. Add `--on-hang abort` to free the nodes.
# In the background, because bash runs no trap while it waits for a command in the foreground.
hvd-debug run -- srun "$@" &
training=$!

# The signal ends a `wait` too. The last one gives the job's own exit status.
while kill -0 "$training" 2>/dev/null; do wait "$training"; done
wait "$training"
