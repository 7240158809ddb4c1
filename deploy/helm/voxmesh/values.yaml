# The defaults run the cascade on CPUs, with one pod for the gateway and one for each stage.

image:
  # Where you pushed the image that deploy/Dockerfile builds. No image is published.
  repository: voxmesh
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
# Replaces the prefix of every object's name.
fullnameOverride: ""

# The model: `cascade`, a hub name, or a folder under /models.
model: cascade
# Deploys only the stages for some of `speech`, `transcription` and `text`. Empty means all.
only: []
# How long requests may go on in a pod that is stopping. The chart derives the grace period from it.
drainSeconds: 30
# How long calls may go on in a gateway that is stopping, if that is longer. It stops as soon as they have ended.
callDrainSeconds: 1800
# Whether old stages stay until the old gateways have gone, as an upgrade to another link version needs. `helm upgrade`
# finds that out by itself. Set it for such an upgrade if your tool renders the chart without a cluster.
overlapVersions: false
# Text files by name, which every pod finds in /files: a lexicon, a chat template, or a Python module of hooks.
files: {}

# What every pod gets. `gateway` and each of `stages` can override any of these keys.
defaults:
  # The number of pods, unless autoscaling is on.
  replicas: 1
  # Options of `voxmesh stage`, spelled as in its config file: `{max_requests: 64, voice: [a, b]}`. Batch sizes, limits
  # and the recogniser follow each pod's GPU unless you set them here.
  options:
    host: 0.0.0.0
    log_format: json
  # Other environment variables, such as `HF_TOKEN` or `OTEL_EXPORTER_OTLP_ENDPOINT`.
  env: []
  # Overrides keys of the top-level `image`.
  image: {}
  # The number of GPUs in each pod.
  gpus: 0
  # The resource name under which the nodes offer GPUs.
  gpuResource: nvidia.com/gpu
  # The size of /dev/shm in a pod with several GPUs.
  sharedMemory: 2Gi
  # A stage runs one thread for each CPU of its limit, or else of its request.
  resources:
    requests: {cpu: 1, memory: 1536Mi}
  # How long a pod may take to download, load and warm up its model.
  startupSeconds: 900
  # How long a probe waits for an answer. Raise it if healthy pods on busy nodes get restarted.
  probeTimeoutSeconds: 5
  # How long a new pod must be ready before a rollout goes on, so that proxies and gateways find it.
  minReadySeconds: 10
  # How long a pod still admits requests after it is told to stop.
  preStopSeconds: 5
  # Empty starts a new pod before an old one stops. With GPUs the old one stops first, to free them.
  strategy: {}
  autoscaling:
    # Creates a HorizontalPodAutoscaler. A target of 0 is off.
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # The target share of the mesh's measured capacity that is in use. It needs an external metrics adapter.
    slackUsedPercent: 0
    # The target CPU use of the average pod, as a share of its request.
    cpuPercent: 70
    # The target number of requests in the average pod. It needs a custom metrics adapter.
    activeRequests: 0
    # The target number of requests waiting in the average pod. It needs the same adapter.
    queuedRequests: 0
    behavior: {}
  disruptionBudget:
    # Creates a PodDisruptionBudget.
    enabled: true
    # It is not used if you set `minAvailable`.
    maxUnavailable: 1
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Empty makes replicas prefer different nodes.
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""
  podLabels: {}
  podAnnotations: {}
  volumes: []
  volumeMounts: []
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}

# Overrides `defaults` for the gateway's pods.
gateway:
  gpus: 0
  resources:
    requests: {cpu: 500m, memory: 512Mi}

# Overrides `defaults` for each stage. A stage also takes `enabled: false`, or `runsWith: STAGE` to run in that stage's
# pods and share their GPUs.
stages:
  encoder: {}
  thinker: {}
  talker: {}
  vocoder: {}

# The gateway's Service.
service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 50051
  # `ClientIP` keeps a client on the gateway that holds its earlier audio replies.
  sessionAffinity: None
  annotations: {}
  # Whether a gateway leaves the Service while some stage has no replica. If it stays, requests that need
  # that stage wait for it and the others are served.
  needsEveryStage: false

# Home Assistant's protocol, on a Service of its own. It has no key, so whoever reaches the port can use transcription
# and speech, whatever `apiKey` says.
wyoming:
  enabled: false
  port: 10300
  serviceType: ClusterIP
  # The NetworkPolicy peers that may connect. Empty admits every pod, and more with another `serviceType`.
  from: []

# /models, where downloads are kept. By default each pod has its own, which ends with the pod.
modelCache:
  # The name of a claim of yours.
  existingClaim: ""
  # Creates one claim for all the stages.
  create: false
  # The size of the claim that `create` makes.
  size: 10Gi
  # Its storage class. Empty means the cluster's default.
  storageClassName: ""
  # Its access modes.
  accessModes: [ReadWriteMany]

# /voices in the gateways, where cloned and designed voices are stored. Without a claim, no voice can be stored.
voices:
  # The name of a claim of yours.
  existingClaim: ""
  # Creates one claim for all the gateways. `helm uninstall` keeps it.
  create: false
  # The size of the claim that `create` makes.
  size: 5Gi
  # Its storage class. Empty means the cluster's default.
  storageClassName: ""
  # Its access modes.
  accessModes: [ReadWriteMany]

# The secret that protects the stages. It is generated at install and kept across upgrades, unless you name a Secret.
meshSecret:
  # The name of a Secret of yours.
  existingSecret: ""
  # The entry of that Secret.
  key: mesh-secret
# The key that clients send. It is generated and kept in the same way.
apiKey:
  # The name of a Secret of yours.
  existingSecret: ""
  # The entry of that Secret.
  key: api-key

# A Secret of yours with the file of --api-keys: more keys, each with a name and limits. A change needs no restart.
apiKeys:
  # The name of a Secret of yours.
  existingSecret: ""
  # The entry of that Secret.
  key: api-keys.yaml

# Generate no API key, and serve whoever reaches the gateway. If you name a Secret of keys, clients still need one.
allowAnonymous: false

# The key of the server that stages.thinker.options.thinker_url names. Only the thinker's pods get it.
thinkerKey:
  # The name of a Secret of yours.
  existingSecret: ""
  # The entry of that Secret.
  key: thinker-key

# TLS on the gateway's HTTP and gRPC ports.
tls:
  # The name of a Secret of type kubernetes.io/tls.
  existingSecret: ""
  # The entry of that Secret that `helm test` trusts. Use ca.crt if a private CA signed the certificate.
  trustKey: tls.crt

networkPolicy:
  # Creates NetworkPolicies that keep clients away from the stages.
  enabled: true
  # The NetworkPolicy peers that may call the gateway. Empty admits everyone.
  clientsFrom: []
  # The peers that may read the metrics. Empty admits everyone.
  metricsFrom:
    - namespaceSelector: {}

# An Ingress for the gateway's HTTP and WebSocket routes.
ingress:
  enabled: false
  className: ""
  host: ""
  # The Secret that holds the certificate for `host`.
  tlsSecret: ""
  annotations: {}

# A ServiceMonitor for the Prometheus operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# A ConfigMap for Grafana's sidecar. The dashboard needs the labels that the ServiceMonitor adds.
dashboard:
  enabled: false
  # Empty means `{grafana_dashboard: "1"}`.
  labels: {}
# A PrometheusRule. The alerts need the labels that the ServiceMonitor adds.
alerts:
  enabled: false
  labels: {}
