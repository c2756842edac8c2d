#!/usr/bin/env bash
# A study to copy and edit. It runs on the cluster in DASK_SCHEDULER_ADDRESS, or else on threads.
set -euo pipefail
usage="usage: study.sh VCF_PATTERN PHENOTYPES TRAIT PREFIX"
vcfs=${1:?$usage} phenotypes=${2:?$usage} trait=${3:?$usage} prefix=${4:?$usage}
where=(--scheduler "${DASK_SCHEDULER_ADDRESS:-threads}")

[[ -e $prefix.vcz ]] || daskgen ingest "$vcfs" -o "$prefix.vcz" "${where[@]}"
[[ -e $prefix.eigenvec ]] || daskgen pca "$prefix.vcz" -k 10 -o "$prefix" "${where[@]}"
[[ -e $prefix.grm.id ]] || daskgen grm "$prefix.vcz" -o "$prefix" "${where[@]}"
daskgen gwas "$prefix.vcz" --pheno "$phenotypes" --trait "$trait" --family linear \
    --covar-file "$prefix.eigenvec" -o "$prefix" "${where[@]}"
