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
if ! command -v micromamba >/dev/null; then
  echo "This suite installs its servers with micromamba, which is not on PATH." >&2
  echo "See https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
  exit 2
fi
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
  valkey-server kubernetes-server etcd kubernetes-helm
installed
