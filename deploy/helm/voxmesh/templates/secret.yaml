{{- $old := (lookup "v1" "Secret" .Release.Namespace (print (include "voxmesh.name" .) "-secrets")).data | default dict }}
{{- $data := dict }}
{{- range list .Values.meshSecret .Values.apiKey }}
  {{- if and (not .existingSecret) (dig "enabled" true .) }}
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
