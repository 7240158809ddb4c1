# Qwen3-Omni on four GPUs, one for each stage. The thinker's needs 80 GB; 16 GB hold each of the others.
model: Qwen/Qwen3-Omni-30B-A3B-Instruct

image:
  tag: 0.1.0-cuda

defaults:
  gpus: 1
  startupSeconds: 3600
  options: {device: cuda}
  resources:
    requests: {cpu: 4, memory: 16Gi}

gateway:
  resources:
    requests: {cpu: 2, memory: 2Gi}

stages:
  thinker:
    resources:
      requests: {memory: 64Gi}

modelCache:
  create: true
  size: 100Gi
