{{- range $name, $claim := dict "models" .Values.modelCache "voices" (.Values.voices | default dict) }}
{{- if and .create (not .existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "voxmesh.metadata" (list $ $name) | nindent 2 }}
  {{- if eq $name "voices" }}{{/* models can be downloaded again, but users' recordings cannot */}}
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
spec:
  {{- /* After an upgrade with --reuse-values, the keys that the old chart lacked have no defaults. */}}
  accessModes: {{ .accessModes | default (list "ReadWriteMany") | toJson }}
  {{- with .storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .size | default "5Gi" }}}
{{- end }}
{{- end }}
