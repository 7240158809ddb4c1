{{- with .Values.files }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "voxmesh.metadata" (list $ "files") | nindent 2 }}
data: {{ toJson . }}
{{- end }}
