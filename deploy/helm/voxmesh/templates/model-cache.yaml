{{- with .Values.modelCache }}
{{- if and .create (not .existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "voxmesh.metadata" (list $ "models") | nindent 2 }}
spec:
  accessModes: {{ toJson .accessModes }}
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .size }}}
{{- end }}
{{- end }}
