apiVersion: v2
name: voxmesh
description: A serving mesh for models that listen, think and speak
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0" # for gRPC probes
annotations:
  linkVersion: "1" # LINK_VERSION of the image that this chart is for
