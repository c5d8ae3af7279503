#!/usr/bin/env bash
# Runs a command under Slurm, and requeues the job until that command has ended by itself. For one node:
#
#     sbatch --gpus 8 --time 24:00:00 scripts/slurm.sh scripts/qwen3-8b-node.sh DATA
#
# Half an hour before the time limit, training is asked to save at the end of its batch. Whatever still runs after
# GRACE seconds is ended: curation, evaluation and training all continue from what they have saved.
#SBATCH --job-name=kernelloop
#SBATCH --nodes=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@1800
#SBATCH --open-mode=append
set -uo pipefail
: "${1:?usage: sbatch [OPTIONS] $0 COMMAND [ARGUMENT ...]}" "${SLURM_JOB_ID:?start this with sbatch}"
scratch=$(mktemp -d) || exit
trap 'rm -rf "$scratch"' EXIT
export KERNELLOOP_STOP_FILE=$scratch/stop
trap 'touch "$KERNELLOOP_STOP_FILE"; deadline=$((SECONDS + ${GRACE:-1500}))' USR1

set -m # The command gets a process group of its own, so that all of it can be ended.
"$@" &
job=$!
set +m
while kill -0 "$job" 2>/dev/null; do
    if [[ -v deadline ]] && ((SECONDS >= deadline)); then
        kill -KILL -- "-$job"
    fi
    sleep 1
done
wait "$job"
status=$?

if ((status != 0)) && [[ -v deadline ]]; then
    echo "Out of time: job $SLURM_JOB_ID goes back into the queue." >&2
    scontrol requeue "$SLURM_JOB_ID"
else
    exit "$status"
fi
