# The cascade, with Qwen3-TTS on one GPU as its voice, and a ReadWriteMany volume for cloned voices.
model: cascade

defaults:
  options: {voice: Qwen/Qwen3-TTS-12Hz-0.6B-Base}

stages:
  talker:
    gpus: 1
    image: {tag: 0.1.0-cuda}
    options: {device: cuda}
    resources:
      requests: {cpu: 4, memory: 8Gi}
  vocoder: {runsWith: talker}

voices:
  create: true
