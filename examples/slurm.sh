#!/bin/bash
# Runs `pitstop train` as a Slurm job that saves when it is preempted or out of time, and goes on when it is requeued.
# On several nodes it starts a Ray cluster first. With Pitstop's environment active, in a folder that all nodes share:
#
#   sbatch --nodes=2 examples/slurm.sh run.toml trainer.ranks=8 engine.replicas=8
#
# docs/clusters.md#slurm explains it. The number in --signal must cover one step's training and one checkpoint.
#SBATCH --job-name=pitstop
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

readonly STOPPED=143 # the exit code after SIGTERM
step=(srun --overlap --nodes=1 --ntasks=1 --input=none)

address_of() {
    getent ahostsv4 "$(scontrol show node "$1" | grep -oP 'NodeAddr=\K\S+')" | awk 'NR == 1 { print $1 }'
}

# Slurm may send SIGTERM to every process of the job, and Ray must outlive that until the checkpoint is written. So Ray
# runs with the signal blocked. srun, which would answer it with SIGKILL, is detached from this script.
start_ray_on() {
    setsid --fork "${step[@]}" --nodelist="$1" env --block-signal=TERM \
        ray start --block --disable-usage-stats --node-ip-address="$(address_of "$1")" "${@:2}" >/dev/null
}

start_ray() {
    RAY_ADDRESS=$(address_of "$SLURMD_NODENAME"):${RAY_PORT:-6379}
    RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))') # other users can reach Ray's ports
    export RAY_ADDRESS RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_TMPDIR=${RAY_TMPDIR:-/tmp/ray-$UID}
    for node in $(scontrol show hostnames); do
        if [[ $node == "$SLURMD_NODENAME" ]]; then
            start_ray_on "$node" --head --port="${RAY_ADDRESS#*:}" --include-dashboard=false
        else
            start_ray_on "$node" --address="$RAY_ADDRESS"
        fi
    done
    timeout --foreground 600 python - "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys, time, ray
ray.init(log_to_driver=False)
while len(ray.nodes()) < int(sys.argv[1]):
    time.sleep(1)
PYTHON
}

finish() {
    local code=$?
    trap '' TERM
    scancel --quiet --signal=USR1 "$SLURM_JOB_ID" || true # ends the job's steps, and not this script
    # A job that has been cancelled, or that Slurm is requeueing itself, no longer counts as running.
    if ((code == STOPPED)) && [[ $(squeue --noheader --format=%T --jobs="$SLURM_JOB_ID") == RUNNING ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
    exit "$code"
}

trap finish EXIT
trap 'exit $STOPPED' TERM
# At the start of a preempted job's grace time, Slurm signals only its steps. This one passes that on.
("${step[@]}" sleep infinity 2>/dev/null || (($? != STOPPED)) || kill -TERM $$) &

if ((SLURM_JOB_NUM_NODES > 1)); then
    start_ray
    set -- "$@" cluster.launcher=ray
fi

pitstop train "$@" &
controller=$!
trap 'kill -TERM $controller 2>/dev/null || true' TERM
while kill -0 $controller 2>/dev/null; do
    wait $controller || true # a signal ends the wait, while the controller is still saving
done
wait $controller
