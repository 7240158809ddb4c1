{{- $old := (lookup "v1" "Secret" .Release.Namespace (print (include "voxmesh.name" .) "-secrets")).data | default dict }}
{{- $data := dict }}
{{- $secrets := list .Values.meshSecret }}
{{- if include "voxmesh.hasApiKey" . }}
  {{- $secrets = append $secrets .Values.apiKey }}
{{- end }}
{{- range $secrets }}
  {{- if not .existingSecret }}
    {{- if hasKey $data .key }}{{ fail "meshSecret.key and apiKey.key must differ" }}{{ end }}
    {{- $_ := set $data .key (get $old .key | default (randAlphaNum 48 | b64enc)) }}
  {{- end }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "voxmesh.metadata" (list $ "secrets") | nindent 2 }}
data: {{ toJson . }}
{{- end }}
