{{/* Short enough for the longest suffix, -gateway-metrics. */}}
{{- define "voxmesh.name" -}}
{{- $name := contains "voxmesh" .Release.Name | ternary .Release.Name (print .Release.Name "-voxmesh") -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 47 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes (list $ COMPONENT). Without a component it selects the whole release. */}}
{{- define "voxmesh.selector" -}}
app.kubernetes.io/name: voxmesh
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- range rest . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end -}}

{{/* An object's name and labels. Takes (list $ SUFFIX). */}}
{{- define "voxmesh.metadata" -}}
{{- $ := first . -}}
name: {{ include "voxmesh.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "voxmesh.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end -}}

{{/* Takes (list $ NAME). */}}
{{- define "voxmesh.host" -}}
{{ include "voxmesh.name" (first .) }}-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end -}}

{{/*
The mesh's layout as JSON: for each Deployment, its values over the defaults, and `members`, the processes
that its pods run. A member has a `name`, its `ports`, and `upstream`, the Deployment that streams to it.
*/}}
{{- define "voxmesh.pods" -}}
{{- $all := merge (dict "gateway" .Values.gateway) .Values.stages -}}
{{- $jobs := dict "encoder" "transcription" "thinker" "text" "talker" "speech" "vocoder" "speech" -}}
{{- $enabled := dict "gateway" true -}}
{{- range $name, $job := $jobs -}}
  {{- $inOnly := or (empty $.Values.only) (has $job $.Values.only) -}}
  {{- $_ := set $enabled $name (and $inOnly (dig "enabled" true (get $all $name | default dict))) -}}
{{- end -}}
{{- $pods := dict -}}
{{- $upstream := "" -}}
{{- range $name := list "gateway" "encoder" "thinker" "talker" "vocoder" -}}
  {{- $stage := get $all $name | default dict -}}
  {{- if get $enabled $name -}}
    {{- $owner := $stage.runsWith | default $name -}}
    {{- $values := get $all $owner | default dict -}}
    {{- if $stage.runsWith -}}
      {{- if or $values.runsWith (not (get $enabled $owner)) -}}
        {{- fail (printf "stages.%s.runsWith: the %s has no pods of its own" $name $owner) -}}
      {{- end -}}
      {{- with omit $stage "runsWith" "enabled" | keys | sortAlpha -}}
        {{- fail (printf "the %s runs in the %s's pods, so set %s under stages.%s" $name $owner (join ", " .) $owner) -}}
      {{- end -}}
    {{- end -}}
    {{- $pod := get $pods $owner | default (mergeOverwrite (deepCopy $.Values.defaults) (deepCopy $values)) -}}
    {{- $members := $pod.members | default list -}}
    {{- $i := len $members -}}
    {{- $ports := dict "grpc" (add 50051 $i) "metrics" (add 9090 $i) -}}
    {{- $_ := eq $name "gateway" | ternary (dict "http" 8000) (dict "stream" (add 5550 $i)) | merge $ports -}}
    {{- if and (eq $name "gateway") ($.Values.wyoming).enabled -}}
      {{- $_ := set $ports "wyoming" 10300 -}}
    {{- end -}}
    {{- $_ := set $pod "members" (append $members (dict "name" $name "ports" $ports "upstream" $upstream)) -}}
    {{- $_ := set $pods $owner $pod -}}
    {{- $upstream = eq $name "gateway" | ternary "" $owner -}}
  {{- end -}}
{{- end -}}
{{- if eq (len $pods) 1 }}{{ fail "enable at least one of the stages" }}{{ end -}}
{{- toJson $pods -}}
{{- end -}}

{{- define "voxmesh.gatewayDrainSeconds" -}}
{{- max .Values.drainSeconds (.Values.callDrainSeconds | default 0) -}}
{{- end -}}

{{/*
How long a rollout keeps a stage's old pods after its new ones are ready, or nothing if the link version stays the same.
Old gateways need old stages, and are replaced only when the slowest new stage has started. Then they drain,
and their calls get 20 s for a last turn.
*/}}
{{- define "voxmesh.overlapSeconds" -}}
{{- $installed := lookup "apps/v1" "Deployment" .Release.Namespace (print (include "voxmesh.name" .) "-gateway") -}}
{{- $installedVersion := dig "metadata" "annotations" "voxmesh/link-version" "0" $installed -}}
{{- if or .Values.overlapVersions (and $installed (ne $installedVersion .Chart.Annotations.linkVersion)) -}}
  {{- $pods := include "voxmesh.pods" . | fromJson -}}
  {{- $startupSeconds := 0 -}}
  {{- range $pods }}{{ $startupSeconds = max $startupSeconds .startupSeconds }}{{ end -}}
  {{- add $startupSeconds (dig "minReadySeconds" 10 $pods.gateway) (dig "preStopSeconds" 5 $pods.gateway) (include "voxmesh.gatewayDrainSeconds" .) 20 -}}
{{- end -}}
{{- end -}}

{{/* The name of the claim for "models" or "voices", or nothing if there is none. Takes (list $ NAME VALUES). */}}
{{- define "voxmesh.claim" -}}
{{- $claim := last . | default dict -}}
{{- if or $claim.existingClaim $claim.create -}}
{{- $claim.existingClaim | default (printf "%s-%s" (include "voxmesh.name" (first .)) (index . 1)) -}}
{{- end -}}
{{- end -}}

{{/* The gateway's --stages. */}}
{{- define "voxmesh.stages" -}}
{{- $addresses := list -}}
{{- range omit (include "voxmesh.pods" . | fromJson) "gateway" -}}
  {{- range .members -}}
    {{- $addresses = printf "%s=%s:%v" .name (include "voxmesh.host" (list $ .name)) .ports.grpc | append $addresses -}}
  {{- end -}}
{{- end -}}
{{- join "," $addresses -}}
{{- end -}}

{{/* An option as its variable's text. YAML reads `off` as false, so booleans go back to on and off. */}}
{{- define "voxmesh.option" -}}
{{- if kindIs "bool" . }}{{ ternary "on" "off" . }}
{{- else if kindIs "slice" . }}{{ join "," . }}
{{- else if kindIs "map" . }}
  {{- range $i, $key := keys . | sortAlpha }}{{ if $i }},{{ end }}{{ $key }}={{ get $ $key }}{{ end }}
{{- else if kindIs "string" . }}{{ . }}
{{- else if kindIs "invalid" . }}{{/* null: an empty variable counts as unset */}}
{{- else }}{{ toJson . }}
{{- end -}}
{{- end -}}

{{/* Not empty if clients need a key. With apiKeys too there is the one of apiKey, which `helm test` sends. */}}
{{- define "voxmesh.hasApiKey" -}}
{{- with .Values -}}
{{- if or (not .allowAnonymous) .apiKey.enabled .apiKey.existingSecret (.apiKeys).existingSecret }}true{{ end -}}
{{- end -}}
{{- end -}}

{{/* The variable for one of the secrets. Takes (list $ VARIABLE VALUES). */}}
{{- define "voxmesh.secretVariable" -}}
{{- $secret := last . -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ $secret.existingSecret | default (print (include "voxmesh.name" (first .)) "-secrets") | quote }}
      key: {{ $secret.key | quote }}
{{- end -}}

{{/* Takes (list $ POD SERVICE), where the health service is "" for readiness, or "liveness". */}}
{{- define "voxmesh.probe" -}}
{{- $ := first . -}}
{{- $members := (index . 1).members -}}
{{- $ports := (first $members).ports -}}
{{- $seconds := dig "probeTimeoutSeconds" 5 (index . 1) | int -}}
{{- if and $ports.http $.Values.tls.existingSecret -}}{{/* the kubelet's gRPC probe has no TLS */ -}}
httpGet: {scheme: HTTPS, port: {{ $ports.http }}, path: {{ empty (last .) | ternary "/readyz" "/healthz" }}}
{{- else if rest $members -}}
exec:
  command: [python, -c, {{ $.Files.Get "files/probe.py" | toJson }}, {{ last . | quote }}, {{ sub $seconds 2 | max 1 | quote }}
    {{- range $members }}, {{ quote .ports.grpc }}{{ end }}]
{{- else -}}
grpc: {port: {{ $ports.grpc }}, service: {{ last . | quote }}}
{{- end }}
timeoutSeconds: {{ $seconds }}
{{- end -}}

{{/* What the mesh's pods and the test's have in common. Both take (list $ POD). */}}
{{- define "voxmesh.podSpec" -}}
{{- $pod := last . -}}
enableServiceLinks: false {{- /* they would make unknown VOXMESH_ variables */}}
automountServiceAccountToken: false
securityContext: {{ toJson $pod.podSecurityContext }}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{- with get $pod $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "voxmesh.container" -}}
{{- $image := mergeOverwrite (deepCopy (first .).Values.image) (last .).image -}}
image: {{ print $image.repository ":" ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext: {{ toJson (last .).securityContext }}
{{- end -}}
