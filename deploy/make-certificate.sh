#!/usr/bin/env bash
# Make a private key, its certificate, and DIRECTORY/dask.yaml, which has Dask demand that certificate
# of every peer. MOUNTED is the path at which the cluster will see DIRECTORY, if that differs.
set -euo pipefail
directory=$(realpath -m "${1:?usage: make-certificate.sh DIRECTORY [MOUNTED]}")
mounted=${2:-$directory}

umask 077
mkdir -p "$(dirname "$directory")"
mkdir "$directory"  # never replace a key that is in use
openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$directory/key.pem"
openssl req -x509 -days 365 -subj /CN=daskgen -key "$directory/key.pem" -out "$directory/cert.pem"
cat >"$directory/dask.yaml" <<YAML
distributed:
  comm:
    require-encryption: true
    default-scheme: tls
    tls:
      ca-file: "$mounted/cert.pem"
      scheduler: &identity {cert: "$mounted/cert.pem", key: "$mounted/key.pem"}
      worker: *identity
      client: *identity
YAML
