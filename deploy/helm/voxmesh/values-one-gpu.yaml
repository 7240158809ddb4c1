# Qwen3-Omni on one GPU of 80 GB or more. Kubernetes allots whole cards, so the four stages share a pod.
model: Qwen/Qwen3-Omni-30B-A3B-Instruct

image:
  tag: 0.1.0-cuda

defaults:
  startupSeconds: 3600

gateway:
  resources:
    requests: {cpu: 2, memory: 2Gi}

stages:
  thinker:
    gpus: 1
    options: {device: cuda}
    resources:
      requests: {cpu: 8, memory: 80Gi}
  encoder: {runsWith: thinker}
  talker: {runsWith: thinker}
  vocoder: {runsWith: thinker}

modelCache:
  create: true
  size: 100Gi
  accessModes: [ReadWriteOnce]
