{{- range $name, $pod := include "voxmesh.pods" . | fromJson }}
{{- with $pod.autoscaling }}
{{- if .enabled }}
{{- if not (or .cpuPercent .activeRequests .queuedRequests .slackUsedPercent) }}
  {{- fail (printf "the %s's autoscaling needs slackUsedPercent, cpuPercent, activeRequests or queuedRequests" $name) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "voxmesh.metadata" (list $ $name) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "voxmesh.name" $ }}-{{ $name }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- with .slackUsedPercent }}
    - type: External
      external:
        metric:
          name: voxmesh_slack_used_ratio
          selector:
            matchLabels: {app_kubernetes_io_instance: {{ quote $.Release.Name }}}
        target: {type: Value, value: {{ mul . 10 }}m}
    {{- end }}
    {{- with .cpuPercent }}
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ . }}}}
    {{- end }}
    {{- range $metric, $target := dict "active" .activeRequests "queued" .queuedRequests }}
    {{- if $target }}
    - type: Pods
      pods:
        metric: {name: voxmesh_{{ $metric }}_requests}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}
    {{- end }}
  {{- with .behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}

{{- with $pod.disruptionBudget }}
{{- if .enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "voxmesh.metadata" (list $ $name) | nindent 2 }}
spec:
  {{- pick . (hasKey . "minAvailable" | ternary "minAvailable" "maxUnavailable") | toYaml | nindent 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "voxmesh.selector" (list $ $name) | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
