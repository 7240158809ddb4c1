# Goes after values-qwen3-omni.yaml, and splits the thinker across two GPUs of 48 GB on one node.
stages:
  thinker:
    gpus: 2
    options: {tensor_parallel: 2}
    resources:
      requests: {cpu: 8}
