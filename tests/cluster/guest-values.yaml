# For the emulated node, which is about a hundred times slower at arithmetic. The last release's chart reads it too.
defaults:
  startupSeconds: 2400
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  options:
    admission: "off"
    silence_seconds: 120
    step_seconds: 1800
    stall_seconds: 3600
    resume_seconds: 2400
  env:
    - {name: HF_ENDPOINT, value: "http://10.0.2.100:8080"}
    - {name: HF_HUB_DOWNLOAD_TIMEOUT, value: "300"}
    - {name: HF_HUB_ETAG_TIMEOUT, value: "300"}
gateway:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
modelCache: {create: true, storageClassName: models}
