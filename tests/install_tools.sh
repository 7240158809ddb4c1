#!/usr/bin/env bash
# Installs the programs that the tests need and that are not on PATH: from Debian, and into .tools/.
set -euo pipefail
prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools"
PATH="$PATH:$prefix/bin"

debs=()
command -v chromium >/dev/null || command -v google-chrome >/dev/null || debs+=(chromium)
if [ "$(uname -sm)" = "Linux x86_64" ]; then # for the kernels of other CPUs
    command -v aarch64-linux-gnu-gcc >/dev/null || debs+=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
    command -v qemu-aarch64 >/dev/null || debs+=(qemu-user)
    [ -d /usr/include/simde ] || debs+=(libsimde-dev)
fi
if [ ${#debs[@]} -gt 0 ]; then
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "The tests need these Debian packages, or their like: ${debs[*]}." >&2
        exit 1
    fi
    apt-get update -qq && apt-get install -qq --no-install-recommends "${debs[@]}" >/dev/null
fi

# Users get Kokoro's voices from the hub. Not every mirror of it has them, so tests take its makers' npm package.
if [ ! -d "$prefix-kokoro/voices" ]; then
    command -v npm >/dev/null || { echo "The tests need npm, to fetch Kokoro's voices." >&2; exit 1; }
    mkdir -p "$prefix-kokoro"
    (cd "$prefix-kokoro" && tar xzf "$(npm pack --silent kokoro-js@1.2.1)" --strip-components=1 package/voices && rm ./*.tgz)
fi

# The same for Smart Turn, which is in its makers' wheel.
if [ ! -f "$prefix-turn/smart-turn-v3.2-cpu.onnx" ]; then
    mkdir -p "$prefix-turn"
    (cd "$prefix-turn" && python3 -m pip download --quiet --no-deps pipecat-ai==1.15.0 && python3 -m zipfile -e ./*.whl wheel &&
        mv wheel/pipecat/audio/turn/smart_turn/data/*.onnx . && rm -r wheel ./*.whl)
fi

# Qwen3-TTS's reference pins an old transformers. Its process puts this folder ahead of the tests' packages.
if [ ! -d "$prefix-qwen-tts/qwen_tts" ]; then
    install=(python3 -m pip install --quiet --no-compile --upgrade --target "$prefix-qwen-tts")
    "${install[@]}" librosa==0.11.0
    "${install[@]}" --no-deps qwen-tts==0.1.1 transformers==4.57.3 'huggingface-hub<1' 'tokenizers>=0.22,<=0.23.0'
fi

programs=() packages=()
for pair in helm:kubernetes-helm kube-apiserver:kubernetes-server etcd:etcd openssl:openssl \
    buf:buf 'llama-server:llama.cpp=*=cpu*'; do
    command -v "${pair%:*}" >/dev/null || { programs+=("${pair%:*}"); packages+=("${pair#*:}"); }
done
[ ${#packages[@]} -gt 0 ] || exit 0

if ! command -v micromamba >/dev/null; then
    echo "The tests need: ${programs[*]}." >&2
    echo "Put them on PATH, or install micromamba, which will fetch them from conda-forge." >&2
    exit 1
fi
[ -d "$prefix/conda-meta" ] && verb=install || verb=create
micromamba "$verb" --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}"
