{{- define "voxmesh.peer" -}}
{podSelector: {matchLabels: {{ include "voxmesh.selector" . | fromYaml | toJson }}}}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- range $name, $pod := include "voxmesh.pods" . | fromJson }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "voxmesh.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "voxmesh.selector" (list $ $name) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $member := $pod.members }}
    {{- if eq $name "gateway" }}
    - ports: [{port: {{ .ports.http }}}, {port: {{ .ports.grpc }}}]
      {{- with $.Values.networkPolicy.clientsFrom }}
      from: {{ include "voxmesh.peer" (list $ "test") | fromYaml | append . | toJson }}
      {{- end }}
    {{- with .ports.wyoming }}
    - ports: [{port: {{ . }}}]
      {{- with $.Values.wyoming.from }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
    {{- else }}
    - ports: [{port: {{ .ports.grpc }}}, {port: {{ .ports.stream }}}]
      from: [{{ include "voxmesh.peer" (list $ "gateway") }}]
    {{- end }}
    {{- with .upstream }}
    - ports: [{port: {{ $member.ports.stream }}}]
      from: [{{ include "voxmesh.peer" (list $ .) }}]
    {{- end }}
    - ports: [{port: {{ .ports.metrics }}}]
      {{- with $.Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
