#!/usr/bin/env bash
# Installs into .tools/ whichever of the chart's test programs are neither there nor on PATH.
set -euo pipefail
prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools"
PATH="$PATH:$prefix/bin"

programs=() packages=()
for pair in helm:kubernetes-helm kube-apiserver:kubernetes-server etcd:etcd openssl:openssl; do
    command -v "${pair%:*}" >/dev/null || { programs+=("${pair%:*}"); packages+=("${pair#*:}"); }
done
[ ${#packages[@]} -gt 0 ] || exit 0

if ! command -v micromamba >/dev/null; then
    echo "The Helm chart's tests need: ${programs[*]}." >&2
    echo "Put them on PATH, or install micromamba, which will fetch them from conda-forge." >&2
    exit 1
fi
[ -d "$prefix/conda-meta" ] && verb=install || verb=create
micromamba "$verb" --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}"
