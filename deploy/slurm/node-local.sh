#!/usr/bin/env bash
# Run a command with its compiled kernels and Dask's spill files private and on this node's disk.
set -euo pipefail
directory=${TMPDIR:-/tmp}/daskgen-$UID
mkdir -p -m 700 "$directory"
[[ -O $directory && ! -L $directory ]] || { echo "$directory is not yours. Set TMPDIR." >&2; exit 1; }
export NUMBA_CACHE_DIR=$directory/numba DASK_TEMPORARY_DIRECTORY=$directory
exec "$@"
