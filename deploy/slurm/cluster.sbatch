#!/usr/bin/env bash
# Start a Dask cluster inside one allocation, and run a command with DASK_SCHEDULER_ADDRESS set.
# From the directory that holds deploy/:  sbatch deploy/slurm/cluster.sbatch COMMAND...
#SBATCH --job-name=daskgen
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=8:00:00
set -euo pipefail
: "${1:?usage: sbatch cluster.sbatch COMMAND...}"
: "${DASK_CONFIG:?must name the dask.yaml that make-certificate.sh wrote}"

node_local=$PWD/deploy/slurm/node-local.sh
private=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$private"' EXIT
network=(--protocol tls --dashboard-address 127.0.0.1:0)
[[ -z ${DASKGEN_INTERFACE:-} ]] || network+=(--interface "$DASKGEN_INTERFACE")

dask scheduler "${network[@]}" --port 0 --scheduler-file "$private/scheduler.json" &
until DASK_SCHEDULER_ADDRESS=$(grep -so 'tls://[^"]*' "$private/scheduler.json"); do
    kill -0 $!  # stop if the scheduler has
    sleep 0.2
done
export DASK_SCHEDULER_ADDRESS

# A quarter of the memory is left for the scheduler and the command, which share the first node.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" "$node_local" \
    dask worker "$DASK_SCHEDULER_ADDRESS" "${network[@]}" --nthreads "$SLURM_CPUS_PER_TASK" \
    --memory-limit "$((SLURM_MEM_PER_CPU * SLURM_CPUS_PER_TASK * 3 / 4))MiB" --death-timeout 60 &
python -c "import distributed; distributed.Client().wait_for_workers($SLURM_NTASKS, timeout=600)"

"$node_local" "$@"
