{{- with .Values.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- merge (include "voxmesh.metadata" (list $ "metrics") | fromYaml) (dict "labels" .labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "voxmesh.selector" (list $) | nindent 6 }}
  targetLabels: [app.kubernetes.io/instance] # by which an autoscaler finds this release's slack
  endpoints:
    - {port: metrics, interval: {{ .interval }}}
{{- end }}
{{- end }}
