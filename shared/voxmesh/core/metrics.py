"""The Prometheus metrics. Each process exports those that it has used."""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()

SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 2, 5, 10)

REQUESTS = Counter("voxmesh_requests", "Requests that have ended, by gRPC status", ["stage", "code"])
ACTIVE = Gauge("voxmesh_active_requests", "Requests held", ["stage"])
REFUSED = Counter("voxmesh_refused", "Callers and messages that were turned away", ["port", "reason"])
TOKENS = Counter("voxmesh_tokens", "The thinker's tokens, by the name of the API key", ["key", "kind"])
AUDIO_SECONDS = Counter("voxmesh_audio_seconds", "Audio in and out, by the name of the API key", ["key", "direction"])

QUEUED = Gauge("voxmesh_queued_requests", "Requests that the current step left waiting", ["stage"])
BATCH_ROWS = Histogram("voxmesh_batch_rows", "Rows in a step", ["stage"], buckets=(1, 2, 4, 8, 16, 32, 64))
STEP_SECONDS = Histogram("voxmesh_step_seconds", "Time of a step", ["stage"], buckets=SECONDS)
KV_USE = Gauge("voxmesh_kv_cache_use_ratio", "Share of the KV cache that requests hold", ["stage"])
DRAFTS = Counter("voxmesh_draft_tokens", "Drafts that were verified", ["outcome"])

FIRST_AUDIO = Histogram("voxmesh_first_audio_seconds", "From a request to its first sample", ["stage"], buckets=SECONDS)
UNDERRUNS = Counter("voxmesh_underruns", "Times that a stream's listener would have run out of audio", ["stage"])
RESUMES = Counter("voxmesh_resumes", "Times that a request was reopened after losing a replica", ["stage"])
CONVERSATIONS = Gauge("voxmesh_conversations", "Open live conversations", ["stage"])
TURN_MODEL_FAILED = Gauge("voxmesh_turn_model_failed", "1 while the turn model cannot be loaded", ["stage"])
SPEED = Gauge("voxmesh_speed_listeners", "Seconds of audio that the mesh can deliver in a second", ["stage"])
SLACK_USED = Gauge("voxmesh_slack_used_ratio", "Listeners, against the most that can be served without gaps", ["stage"])
