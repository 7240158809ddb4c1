{{- if (.Values.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $labels := .Values.dashboard.labels | default (dict "grafana_dashboard" "1") }}
  {{- merge (include "voxmesh.metadata" (list $ "dashboard") | fromYaml) (dict "labels" $labels) | toYaml | nindent 2 }}
data:
  voxmesh.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}

{{- if (.Values.alerts).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- $labels := .Values.alerts.labels | default dict }}
  {{- merge (include "voxmesh.metadata" (list $ "alerts") | fromYaml) (dict "labels" $labels) | toYaml | nindent 2 }}
{{- $mesh := printf "namespace=%q,app_kubernetes_io_instance=%q" .Release.Namespace .Release.Name }}
{{- $rules := .Files.Get "files/alerts.yaml" | replace "MESH" $mesh | fromYaml }}
{{- range (first $rules.groups).rules }}
  {{- $_ := merge .labels (dict "namespace" $.Release.Namespace "release" $.Release.Name) }}
{{- end }}
spec: {{ toJson $rules }}
{{- end }}
