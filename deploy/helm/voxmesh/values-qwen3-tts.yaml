# Qwen3-TTS alone, on one GPU. To clone voices, take a Base checkpoint and set voices.create.
model: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice
only: [speech]

stages:
  talker:
    gpus: 1
    image: {tag: 0.1.0-cuda}
    options: {device: cuda}
    resources:
      requests: {cpu: 4, memory: 12Gi}
  vocoder: {runsWith: talker}
