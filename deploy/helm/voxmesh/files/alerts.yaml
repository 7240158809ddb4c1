# Prometheus rules. The chart puts the release's labels in place of MESH.
groups:
  - name: voxmesh
    rules:
      - alert: VoxmeshPodIsDown
        expr: up{MESH} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} has not answered for 15 minutes."
      - alert: VoxmeshRequestsFail
        expr: >-
          sum(rate(voxmesh_requests_total{MESH,stage="gateway",code=~"INTERNAL|UNAVAILABLE|ABORTED|DEADLINE_EXCEEDED"}[5m]))
          / sum(rate(voxmesh_requests_total{MESH,stage="gateway"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail or time out. See the gateway's log and /v1/status."
      - alert: VoxmeshSpeechStutters
        expr: >-
          sum(rate(voxmesh_underruns_total{MESH}[5m]))
          / sum(rate(voxmesh_first_audio_seconds_count{MESH}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Listeners hear {{ $value | humanize }} gaps a reply. Add replicas of the stage with the longest queue."
      - alert: VoxmeshFirstAudioIsLate
        expr: histogram_quantile(0.95, sum by (le) (rate(voxmesh_first_audio_seconds_bucket{MESH}[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One reply in 20 takes over {{ $value | humanizeDuration }} to start."
      - alert: VoxmeshIsOverloaded
        expr: sum(rate(voxmesh_refused_total{MESH,reason=~"overload|no_slack"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Callers are being refused. Add replicas of the stage with the longest queue.
      - alert: VoxmeshKvCacheIsFull
        expr: max by (stage) (avg_over_time(voxmesh_kv_cache_use_ratio{MESH}[5m])) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.stage }} may be preempting requests. Raise kv_cache_tokens, or add a replica."
      - alert: VoxmeshTurnModelIsMissing
        expr: voxmesh_turn_model_failed{MESH} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot load its turn model, so calls' turns end by silence. /v1/status has the reason."
      - alert: VoxmeshLosesReplicas
        expr: sum(rate(voxmesh_resumes_total{MESH}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep moving between replicas. The gateway's log names the ones that are lost.
