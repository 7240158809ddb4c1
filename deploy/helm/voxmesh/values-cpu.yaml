# The cascade on CPUs, with a spare of everything, so that a reply moves on at once when a pod dies.
# It asks for 13 CPUs and 15 GiB at rest. Scaling needs metrics-server.
model: cascade

defaults:
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 6}
  resources:
    limits: {memory: 3Gi}

stages:
  thinker:
    resources:
      requests: {cpu: 2, memory: 2560Mi}
      limits: {memory: 4Gi}
  vocoder:
    resources:
      requests: {cpu: 2}

service:
  sessionAffinity: ClientIP
