# The defaults run the cascade on CPUs, with one pod for the gateway and one for each stage.

image:
  repository: voxmesh # built from deploy/Dockerfile; none is published
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

# cascade, a hub name, or a folder under /models.
model: cascade
# Deploy just the stages for some of speech, transcription and text, as [speech]. By default all.
only: []
# How long live requests may go on in a pod that is being stopped. The grace period follows from it.
drainSeconds: 30
# The same for a gateway's calls, if it is longer. A gateway whose calls have ended stops at once.
callDrainSeconds: 1800
# Whether old stages stay until the old gateways have gone, as an upgrade to another link version needs. `helm upgrade`
# finds that out by itself. Set it for such an upgrade if your tool renders the chart without a cluster.
overlapVersions: false
# Text files by name, which every pod finds in /files: a lexicon, a chat template, or a Python module of hooks.
files: {}

# What every pod gets. `gateway` and each of `stages` can override any of these keys.
defaults:
  replicas: 1
  # Options of `voxmesh stage`, spelled as in its config file: {max_requests: 64, voice: [a, b]}.
  # Batch sizes, limits and ears that are not set here follow the GPU of each pod.
  options:
    host: 0.0.0.0
    log_format: json
  env: [] # other variables, such as HF_TOKEN or OTEL_EXPORTER_OTLP_ENDPOINT
  image: {} # overrides keys of the image above
  gpus: 0
  gpuResource: nvidia.com/gpu
  sharedMemory: 2Gi # /dev/shm, in a pod with several GPUs
  # A stage runs one thread for each CPU of its limit, or else of its request.
  resources:
    requests: {cpu: 1, memory: 1536Mi}
  startupSeconds: 900 # to download, load and warm up
  probeTimeoutSeconds: 5 # raise it if busy nodes get healthy pods restarted
  minReadySeconds: 10 # before a rollout counts on a new pod: time for proxies and gateways to find it
  preStopSeconds: 5 # that a pod goes on admitting once it is told to stop
  # By default a new pod starts before an old one stops; with GPUs, after it, since it needs the cards.
  strategy: {}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # The share of the mesh's measured slack that listeners may use; 0 is off. It needs an external metrics adapter.
    slackUsedPercent: 0
    # Targets for the average pod; 0 turns one off. The last two need a custom metrics adapter.
    cpuPercent: 70
    activeRequests: 0
    queuedRequests: 0
    behavior: {}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1 # not used if minAvailable is set
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: [] # by default replicas prefer different nodes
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

gateway:
  gpus: 0
  resources:
    requests: {cpu: 500m, memory: 512Mi}

# Besides the keys of `defaults`, a stage takes `enabled: false`, or `runsWith: STAGE` to run in that
# stage's pods and share their GPUs.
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
  sessionAffinity: None # ClientIP keeps a client on the gateway that holds its earlier audio replies
  annotations: {}
  # Whether a gateway leaves the Service while some stage has no replica. If it stays, requests that need
  # that stage wait for it and the others are served.
  needsEveryStage: false

# Home Assistant's protocol, on a Service of its own. It has no key: whoever reaches the port can use hearing and
# speech, whatever apiKey says. That is every pod, or more with another serviceType, unless `from` lists the
# NetworkPolicy peers that may.
wyoming:
  enabled: false
  port: 10300
  serviceType: ClusterIP
  from: []

# /models, where downloads are kept. By default each pod has its own, which ends with the pod.
modelCache:
  existingClaim: ""
  create: false # one claim for all the stages
  size: 10Gi
  storageClassName: ""
  accessModes: [ReadWriteMany]

# /voices in the gateways, where cloned and designed voices are stored. Without a claim, no voice can be stored.
voices:
  existingClaim: ""
  create: false # one claim for all the gateways, which `helm uninstall` keeps
  size: 5Gi
  storageClassName: ""
  accessModes: [ReadWriteMany]

# Both are generated at install and kept across upgrades, unless they name a Secret of yours.
meshSecret:
  existingSecret: ""
  key: mesh-secret
apiKey:
  existingSecret: ""
  key: api-key

# A Secret of yours with the file of --api-keys: more keys, each with a name and limits. A change needs no restart.
apiKeys:
  existingSecret: ""
  key: api-keys.yaml

# Generate no API key, and serve whoever reaches the gateway. If you name a Secret of keys, clients still need one.
allowAnonymous: false

# The key of the server that stages.thinker.options.thinker_url names. Only the thinker's pods get it.
thinkerKey:
  existingSecret: ""
  key: thinker-key

# TLS on the gateway's HTTP and gRPC ports.
tls:
  existingSecret: "" # of type kubernetes.io/tls
  trustKey: tls.crt # its entry that `helm test` trusts: ca.crt if a private CA signed it

networkPolicy:
  enabled: true
  # NetworkPolicy peers. An empty list admits everyone.
  clientsFrom: []
  metricsFrom:
    - namespaceSelector: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Both use the labels that the ServiceMonitor adds.
dashboard: # a ConfigMap for Grafana's sidecar
  enabled: false
  labels: {} # by default {grafana_dashboard: "1"}
alerts: # a PrometheusRule
  enabled: false
  labels: {}
