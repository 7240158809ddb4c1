apiVersion: v1
kind: Service
metadata:
  {{- include "voxmesh.metadata" (list $ "gateway") | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector:
    {{- include "voxmesh.selector" (list $ "gateway") | nindent 4 }}
  ports:
    {{- $plain := empty .Values.tls.existingSecret }}
    - name: http
      port: {{ .Values.service.httpPort }}
      targetPort: gateway-http
      appProtocol: {{ ternary "http" "https" $plain }}
    - name: grpc
      port: {{ .Values.service.grpcPort }}
      targetPort: gateway-grpc
      appProtocol: {{ ternary "kubernetes.io/h2c" "https" $plain }}

{{- if (.Values.wyoming).enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "voxmesh.metadata" (list $ "wyoming") | nindent 2 }}
spec:
  type: {{ .Values.wyoming.serviceType | default "ClusterIP" }}
  selector:
    {{- include "voxmesh.selector" (list $ "gateway") | nindent 4 }}
  ports:
    - {name: wyoming, port: {{ .Values.wyoming.port | default 10300 }}, targetPort: gateway-wyoming}
{{- end }}

{{- /* A headless Service for each stage, and one that keeps the gateway's metrics off its public Service. */}}
{{- range $name, $pod := include "voxmesh.pods" . | fromJson }}
{{- range $member := $pod.members }}
{{- $gateway := eq $name "gateway" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "voxmesh.metadata" (list $ (ternary "gateway-metrics" .name $gateway)) | nindent 2 }}
spec:
  clusterIP: None
  {{- /* The gateway asks each address whether it serves, and so need not wait for a probe and a DNS cache. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "voxmesh.selector" (list $ $name) | nindent 4 }}
  ports:
    {{- range $kind, $port := ternary (pick .ports "metrics") .ports $gateway }}
    - {name: {{ $kind }}, port: {{ $port }}, targetPort: {{ $member.name }}-{{ $kind }}}
    {{- end }}
{{- end }}
{{- end }}
