{{- $overlapSeconds := include "voxmesh.overlapSeconds" . | int }}
{{- range $name, $pod := include "voxmesh.pods" . | fromJson }}
{{- $gateway := eq $name "gateway" }}
{{- $tls := and $gateway $.Values.tls.existingSecret }}
{{- $apiKeys := and $gateway ($.Values.apiKeys).existingSecret }}
{{- $voices := and $gateway (include "voxmesh.claim" (list $ "voices" $.Values.voices)) }}
{{- $gpus := int $pod.gpus }}
{{- $selector := include "voxmesh.selector" (list $ $name) | fromYaml }}
{{- $resources := $pod.resources | default dict }}
{{- $preStopSeconds := dig "preStopSeconds" 5 $pod | int }}

{{- $drainSeconds := ternary (include "voxmesh.gatewayDrainSeconds" $) $.Values.drainSeconds $gateway | int }}
{{- $options := merge (dict "drain_seconds" (toJson $drainSeconds) "model" $.Values.model) $pod.options }}
{{- range $kind, $port := (first $pod.members).ports }}
  {{- $_ := set $options (print $kind "_port") $port }}
{{- end }}
{{- if $gateway }}
  {{- $_ := set $options "stages" (include "voxmesh.stages" $) }}
{{- end }}
{{- /* Wyoming has no key, so it needs this option too. The gateway's other ports still ask for theirs. */}}
{{- if and $gateway (or $.Values.allowAnonymous ($.Values.wyoming).enabled) }}
  {{- $_ := set $options "allow_anonymous" true }}
{{- end }}
{{- if $apiKeys }}
  {{- $_ := set $options "api_keys" "/api-keys/keys.yaml" }}
{{- end }}
{{- if $voices }}
  {{- $_ := set $options "voices_dir" "/voices" }}
{{- end }}
{{- if $tls }}
  {{- $_ := merge $options (dict "tls_cert" "/tls/tls.crt" "tls_key" "/tls/tls.key") }}
{{- end }}
{{- $names := list }}
{{- range $pod.members }}
  {{- $names = append $names .name }}
{{- end }}
{{- if and (has "thinker" $names) (gt (int $options.tensor_parallel) (max 1 $gpus)) }}
  {{- fail (printf "tensor_parallel is %v, but stages.%s.gpus is %d" $options.tensor_parallel $name $gpus) }}
{{- end }}
{{- if $gpus }}
  {{- $_ := set $resources "limits" (merge (dict $pod.gpuResource $gpus) ($resources.limits | default dict)) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "voxmesh.metadata" (list $ $name) | nindent 2 }}
  annotations: {voxmesh/link-version: {{ quote $.Chart.Annotations.linkVersion }}}
spec:
  {{- if not $pod.autoscaling.enabled }}
  replicas: {{ $pod.replicas }}
  {{- end }}
  {{- $minReadySeconds := dig "minReadySeconds" 10 $pod | int }}
  {{- if not $gateway }}
    {{- $minReadySeconds = max $minReadySeconds $overlapSeconds }}
  {{- end }}
  {{- with $minReadySeconds }}
  minReadySeconds: {{ . }}
  {{- end }}
  progressDeadlineSeconds: {{ add $pod.startupSeconds $minReadySeconds 600 }}
  {{- with $pod.strategy }}
  strategy: {{ toJson . }}
  {{- else }}
  {{- $surge := empty $overlapSeconds | ternary 1 "100%" }}
  strategy:
    rollingUpdate: {maxSurge: {{ $gpus | empty | ternary $surge 0 }}, maxUnavailable: {{ min $gpus 1 }}}
  {{- end }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ merge (dict) $selector $pod.podLabels | toJson }}
      {{- $annotations := $pod.podAnnotations | default dict }}
      {{- with $.Values.files }}{{/* a pod reads them when it starts, so a change must replace it */}}
        {{- $_ := set $annotations "checksum/files" (toJson . | sha256sum) }}
      {{- end }}
      {{- with $annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "voxmesh.podSpec" (list $ $pod) | nindent 6 }}
      {{- /* As process 1, voxmesh would miss a SIGTERM that comes while it starts, and run for the whole grace period. */}}
      shareProcessNamespace: true
      {{- /* A process exits within 5 s of its drain, and 5 more are spare. A gateway's calls get 20 for a last turn. */}}
      terminationGracePeriodSeconds: {{ add $preStopSeconds $drainSeconds 10 (ternary 20 0 $gateway) }}
      topologySpreadConstraints:
        {{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
        {{- range $pod.topologySpreadConstraints | default (list $spread) }}
        - {{ merge . (dict "labelSelector" (dict "matchLabels" $selector)) | toJson }}
        {{- end }}
      containers:
        - name: {{ $name }}
          {{- include "voxmesh.container" (list $ $pod) | nindent 10 }}
          command: [voxmesh, stage, {{ join "," $names | quote }}]
          env:
            {{- range $option, $value := $options }}
            - {name: VOXMESH_{{ upper $option }}, value: {{ include "voxmesh.option" $value | quote }}}
            {{- end }}
            {{- include "voxmesh.secretVariable" (list $ "VOXMESH_MESH_SECRET" $.Values.meshSecret) | nindent 12 }}
            {{- if $gateway }}
            {{- if include "voxmesh.hasApiKey" $ }}
            {{- include "voxmesh.secretVariable" (list $ "VOXMESH_API_KEY" $.Values.apiKey) | nindent 12 }}
            {{- end }}
            {{- else }}
            {{- if and (has "thinker" $names) ($.Values.thinkerKey).existingSecret }}
            {{- include "voxmesh.secretVariable" (list $ "VOXMESH_THINKER_KEY" $.Values.thinkerKey) | nindent 12 }}
            {{- end }}
            {{- $bound := dig "limits" "cpu" "" $resources | empty | ternary "requests" "limits" }}
            {{- if and (not $options.threads) (dig $bound "cpu" "" $resources) }}
            - {name: VOXMESH_THREADS, valueFrom: {resourceFieldRef: {resource: {{ $bound }}.cpu, divisor: "1"}}}
            {{- end }}
            - {name: HF_HOME, value: /models}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- end }}
            {{- if $gateway }}{{/* for the turn model, since the image's /models is read-only here */}}
            - {name: HF_HOME, value: /tmp/models}
            {{- end }}
            - {name: HOME, value: /tmp} {{- /* where Triton, torch and the CUDA driver keep caches */}}
            {{- if and $gateway $.Values.files }}
            - {name: PYTHONPATH, value: /files} {{- /* for hooks */}}
            {{- end }}
            {{- range $pod.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            {{- range $member := $pod.members }}
            {{- range $kind, $port := .ports }}
            - {name: {{ $member.name }}-{{ $kind }}, containerPort: {{ $port }}}
            {{- end }}
            {{- end }}
          resources: {{ toJson $resources }}
          startupProbe:
            {{- include "voxmesh.probe" (list $ $pod "") | nindent 12 }}
            periodSeconds: 5
            failureThreshold: {{ div (add $pod.startupSeconds 4) 5 }}
          readinessProbe:
            {{- $stays := and $gateway (not $.Values.service.needsEveryStage) }}
            {{- include "voxmesh.probe" (list $ $pod (ternary "liveness" "" $stays)) | nindent 12 }}
            periodSeconds: 5
            failureThreshold: 2
          livenessProbe:
            {{- include "voxmesh.probe" (list $ $pod "liveness") | nindent 12 }}
            periodSeconds: 10
            {{- /* A shared pod gets time to restart one of its stages by itself. */}}
            failureThreshold: {{ rest $names | empty | ternary 3 9 }}
          {{- if $preStopSeconds }}
          {{- /* Admission stops at SIGTERM, so proxies and gateways must learn of the other pods before it. */}}
          lifecycle:
            preStop: {exec: {command: [sleep, {{ quote $preStopSeconds }}]}}
          {{- end }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if not $gateway }}
            - {name: models, mountPath: /models}
            {{- end }}
            {{- if $voices }}
            - {name: voices, mountPath: /voices}
            {{- end }}
            {{- if gt $gpus 1 }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- if $apiKeys }}{{/* with a subPath, the kubelet would not update the file */}}
            - {name: api-keys, mountPath: /api-keys, readOnly: true}
            {{- end }}
            {{- if $tls }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if $.Values.files }}
            - {name: files, mountPath: /files, readOnly: true}
            {{- end }}
            {{- range $pod.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if not $gateway }}
        - name: models
          {{- with include "voxmesh.claim" (list $ "models" $.Values.modelCache) }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- end }}
        {{- if $voices }}
        - {name: voices, persistentVolumeClaim: {claimName: {{ quote $voices }}}}
        {{- end }}
        {{- if gt $gpus 1 }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $pod.sharedMemory }}}}
        {{- end }}
        {{- if $apiKeys }}
        - name: api-keys
          secret:
            secretName: {{ quote $apiKeys }}
            items: [{key: {{ $.Values.apiKeys.key | default "api-keys.yaml" | quote }}, path: keys.yaml}]
        {{- end }}
        {{- if $tls }}
        - {name: tls, secret: {secretName: {{ quote $tls }}}}
        {{- end }}
        {{- if $.Values.files }}
        - {name: files, configMap: {name: {{ include "voxmesh.name" $ }}-files}}
        {{- end }}
        {{- range $pod.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
