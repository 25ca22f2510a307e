#!/usr/bin/env bash
# Installs Valkey, the Kubernetes API server, etcd and Helm from conda-forge into .tools/cluster.
set -euo pipefail
prefix="$(cd "$(dirname "$0")/../../.." && pwd)/.tools/cluster"

installed() {
  for program in valkey-server kube-apiserver etcd helm; do
    [ -x "$prefix/bin/$program" ] || return 1
  done
}

installed && exit 0
. "$(dirname "$0")/../needs.sh"
needs_micromamba
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
  valkey-server kubernetes-server etcd kubernetes-helm
installed
