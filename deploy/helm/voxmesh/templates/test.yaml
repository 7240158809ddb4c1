{{- $pod := (include "voxmesh.pods" . | fromJson).gateway }}
{{- $stages := include "voxmesh.stages" . }}
{{- $speaks := and (contains "talker=" $stages) (contains "vocoder=" $stages) }}
{{- $tls := .Values.tls.existingSecret }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "voxmesh.metadata" (list $ "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "voxmesh.podSpec" (list $ $pod) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "voxmesh.container" (list $ $pod) | nindent 6 }}
      workingDir: /tmp
      command:
        - sh
        - -exc
        - |
          {{- if $speaks }}
          voxmesh say "Please tell me the capital of France." --seed 0 -o question.wav
          test -s question.wav
          {{- end }}
          {{- if not (contains "thinker=" $stages) }}
          voxmesh status
          {{- else if not $speaks }}
          voxmesh chat "Say hello." --max-tokens 16 --text-only
          {{- else }}
          voxmesh chat {{ contains "encoder=" $stages | ternary "--audio question.wav" "'Say hello.'" }} --max-tokens 16 --temperature 0 -o reply.wav
          test -s reply.wav
          {{- end }}
      env:
        - {name: VOXMESH_SERVER, value: "{{ include "voxmesh.host" (list $ "gateway") }}:{{ .Values.service.grpcPort }}"}
        {{- if include "voxmesh.hasApiKey" . }}
        {{- include "voxmesh.secretVariable" (list $ "VOXMESH_API_KEY" .Values.apiKey) | nindent 8 }}
        {{- end }}
        {{- if $tls }}
        - {name: VOXMESH_TLS_CA, value: /tls/trusted.crt}
        {{- end }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $tls }}
        - {name: tls, mountPath: /tls, readOnly: true}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- if $tls }}
    - name: tls
      secret:
        secretName: {{ quote $tls }}
        items: [{key: {{ quote .Values.tls.trustKey }}, path: trusted.crt}]
    {{- end }}
