"""Every option of `serve` and `stage`. A flag beats a variable, which beats the config file."""

import difflib
import os
import platform
import re
import secrets
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationError, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from voxmesh.core.text_files import read_yaml_mapping
from voxmesh.errors import StartupError

Stage = Literal["encoder", "thinker", "talker", "vocoder"]
STAGES: tuple[Stage, ...] = get_args(Stage)
MAX_LAST_TURN_SECONDS = 20
Task = Literal["speech", "transcription", "text"]
TASK_STAGES: dict[Task, tuple[Stage, ...]] = {
    "speech": ("talker", "vocoder"),
    "transcription": ("encoder",),
    "text": ("thinker",),
}
PREFIX = "VOXMESH_"
# If one of these is given but empty, its source has failed, and the mesh must not start without its protection.
SECRETS = ("api_key", "api_keys", "mesh_secret", "thinker_key", "tls_cert", "tls_key")
REQUESTS_PER_CONVERSATION = 2  # reserved for each conversation: one for a reply, and one for a transcription


def _items(value: Any) -> Any:
    """Accept "a,b" and ["a,b", "c"] for a list."""
    if not isinstance(value, str | list | tuple):
        return value
    texts = [value] if isinstance(value, str) else value
    return [item.strip() for text in texts for item in str(text).split(",") if item.strip()]


def _pairs(value: Any) -> Any:
    """Accept "a=1,b=2" for a mapping. The values of a repeated key are joined with commas."""
    if not isinstance(value, str | list | tuple):
        return value
    pairs: dict[str, list[str]] = {}
    for item in _items(value):
        key, _, text = item.partition("=")
        pairs.setdefault(key.strip(), []).append(text.strip())
    return {key: ",".join(texts) for key, texts in pairs.items()}


Port = Annotated[int, Field(ge=0, le=65535)]
Names = Annotated[list[str], NoDecode, BeforeValidator(_items)]
Secret = Annotated[str, BeforeValidator(lambda text: str(text).strip()), Field(repr=False)]
Addresses = Annotated[list[Annotated[str, Field(pattern=r"^\S+:\d+$")]], BeforeValidator(_items)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, extra="forbid", use_attribute_docstrings=True
    )

    model: str = "cascade"
    """`cascade`, a hub name or a folder. Any model or voice from the hub can be pinned, as NAME@REVISION."""
    host: str = "127.0.0.1"
    """Address to listen on."""
    http_port: Port = 8000
    """The gateway's HTTP port; 0 picks a free one."""
    grpc_port: Port = 50051
    """The gateway's gRPC port, or with `stage` that stage's; 0 picks a free one."""
    wyoming_port: Port | None = None
    """A port for Home Assistant's Wyoming protocol, as 10300. It has no key: see --allow-anonymous."""
    stream_port: Port = 0
    """With `stage`: its ZeroMQ port; 0 picks a free one."""
    stages: Annotated[dict[Stage, Addresses], NoDecode, BeforeValidator(_pairs)] = {}
    """With `stage gateway`: the stages' gRPC addresses, as thinker=HOST:PORT,talker=HOST:PORT."""
    replicas: Annotated[dict[Stage, PositiveInt], NoDecode, BeforeValidator(_pairs)] = {}
    """Processes per stage, as talker=2,vocoder=2."""
    only: Annotated[list[Task], NoDecode, BeforeValidator(_items)] = []
    """Start just the stages for some of speech, transcription and text. By default all, or speech for a TTS MODEL."""
    thinker: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The cascade's chat model: a hub name or a folder. With --thinker-url, its name on that server."""
    chat_template: str = ""
    """A Jinja file to use in place of the thinker's own chat template."""
    thinker_url: str = ""
    """An OpenAI-compatible server to use as the thinker, as http://127.0.0.1:8080/v1."""
    thinker_key: Secret = ""
    """The API key of --thinker-url."""
    thinker_seconds: PositiveFloat = 60
    """How long --thinker-url may be silent before its request is ended."""
    hooks: str = ""
    """Your own steps before and after the thinker, as module:name. They run in the gateway."""
    hook_seconds: PositiveFloat = 10
    """How long one call of a hook may take before its request is ended."""
    ears: str = "openai/whisper-tiny"
    """The cascade's speech recogniser: a hub name or a folder."""
    turn_model: str = "pipecat-ai/smart-turn-v3"
    """The Smart Turn v3 model that detects the end of a live turn: a hub name, an ONNX file, or off."""
    voice: Annotated[Names, Field(min_length=1)] = ["en_US-ljspeech-medium"]
    """The cascade's voice: a Piper or Kokoro name or file, or a TTS model. Repeatable; the first is the default."""
    lexicon: str = ""
    """A YAML file of pronunciations for Piper and Kokoro, as `word: spelling` or `word: /phonemes/`."""
    voices_dir: str = ""
    """A folder in which the gateway stores cloned and designed voices. Several gateways may share it."""
    max_voices: PositiveInt = 256
    """Voices that each API key may keep in --voices-dir."""
    device: str = "auto"
    """A torch device; auto is cuda where there is one, else cpu."""
    devices: Annotated[dict[Stage, str], NoDecode, BeforeValidator(_pairs)] = {}
    """--device for single stages, as thinker=cuda:0,talker=cuda:1."""
    tensor_parallel: PositiveInt = 1
    """GPUs across which the thinker is split, counted from its device."""
    share_process: Annotated[list[Stage | Literal["auto", "off"]], NoDecode, BeforeValidator(_items)] = ["auto"]
    """Stages to run in one process, as talker,vocoder, or off. auto joins those two when they are on one GPU."""
    cuda_graphs: Literal["on", "off"] = "on"
    """Whether a GPU replays captured steps."""
    triton_kernels: Literal["on", "off"] = "on"
    """off runs a GPU on PyTorch's own kernels and without graphs, which is many times slower."""
    quantize: Literal["int8", "int4", "fp8"] | None = None
    """Store the weights of the thinker and of a Qwen talker in 8 or 4 bits. fp8 needs a GPU that has it."""
    cpu_isa: Literal["avx2", "avx512"] | None = None
    """Use no newer x86 instructions than these, in our kernels, torch and oneDNN alike. avx512 is without bf16."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Precision of the weights."""
    random_weights: bool = False
    """Start Qwen3-Omni or Qwen3-TTS from its config alone, for timing. The output is noise."""
    threads: PositiveInt | None = None
    """Cores to compute on; by default all that the process may use, within its container's quota."""
    max_batch_tokens: PositiveInt = 256
    """The most tokens in one step of the engine; longer prompts are cut into chunks. A small CPU takes fewer."""
    speculate: Literal["off", "ngram", "mtp"] | None = None
    """How the thinker drafts tokens: off, ngram (the default) or mtp."""
    draft_tokens: Annotated[int, Field(ge=1, le=64)] | None = None
    """The most drafts of one request in a step; by default 7 for ngram and 2 for mtp."""
    max_batch_rows: PositiveInt = 64
    """Requests in one step of any stage."""
    batch_rows: Annotated[dict[Stage, PositiveInt], NoDecode, BeforeValidator(_pairs)] = {}
    """--max-batch-rows for single stages, as talker=8,vocoder=1."""
    first_chunk_frames: PositiveInt | None = None
    """Frames in a request's first vocoder step; by default the model's choice."""
    max_chunk_frames: PositiveInt | None = None
    """Frames of one request in one vocoder step; by default the model's choice."""
    kv_cache_tokens: Annotated[int, Field(ge=32)] | None = None
    """Size of the KV cache, which also caps the context; by default sized from the device."""
    max_requests: PositiveInt = 128
    """Requests held at once, apart from those of live conversations; more are refused."""
    stream_window: PositiveInt = 16
    """Chunks that a stream may have in flight."""
    scheduling: Literal["deadline", "fcfs"] = "deadline"
    """Serve first the client who will run out of audio soonest, or use first come, first served."""
    admission: Literal["slack", "off"] = "slack"
    """Admit a listener only while those who are playing have audio to spare, or admit all up to --max-requests."""
    expected_listeners: PositiveInt = 16
    """Admission's first guess of how many listeners can be served at once, until it has measured that."""
    max_conversations: PositiveInt = 64
    """Live conversations held at once; more are refused."""
    idle_seconds: PositiveFloat = 600
    """A live conversation whose client sends nothing for this long is closed."""
    stun_server: Annotated[str, Field(pattern=r"^([A-Za-z0-9.-]+(:[0-9]{1,5})?)?$")] = ""
    """A STUN server, as HOST:PORT, from which WebRTC calls learn the gateway's public address. None by default."""
    media_hosts: Names = []
    """Hosts from which media URLs may be fetched, as HOST or HOST:PORT. Without them only data: URLs work."""
    api_key: Secret = ""
    """The key that the gateway's clients must send."""
    api_keys: str = ""
    """A YAML file of several callers' keys and limits, as `name: key`. It is read again when it changes."""
    allow_anonymous: bool = False
    """Serve without a key on an address that other machines can reach."""
    mesh_secret: Secret = ""
    """Authenticates calls to the stages and encrypts their streams. Give every `stage` the same."""
    tls_cert: str = ""
    """A PEM certificate chain for the gateway's ports."""
    tls_key: str = ""
    """The PEM private key of --tls-cert."""
    allowed_origins: Names = []
    """Other sites whose pages may call the gateway, as https://example.com."""
    metrics_port: Port | None = None
    """With `stage`: a port of its own for /metrics. Otherwise the gateway's /metrics holds them."""
    log_format: Literal["text", "json"] = "text"
    """How log lines are written."""
    log_level: Literal["info", "warning"] | None = None
    """info logs each request. It is the default, except for `chat` and `say`."""
    drain_seconds: Annotated[float, Field(ge=0)] = 30
    """After SIGTERM, how long requests and calls may go on. A call that is then in a turn gets up to 20 s more."""
    resume_seconds: Annotated[float, Field(ge=0)] = 60
    """How long a request waits for a stage that it has lost to come back."""
    silence_seconds: PositiveFloat = 3
    """A replica that is silent for this long counts as dead."""
    stall_seconds: PositiveFloat = 120
    """A request that makes no progress for this long is ended."""
    step_seconds: PositiveFloat = 30
    """A stage whose step has run for this long reports itself not serving."""

    @model_validator(mode="after")
    def _check_draft_budget(self) -> Self:
        asked = self.speculate != "off" and (self.speculate or self.draft_tokens)
        needed = 1 + (self.draft_tokens or 1)
        if asked and self.max_batch_tokens < needed:
            raise StartupError(
                f"--max-batch-tokens {self.max_batch_tokens} is too small for one request's drafts: "
                f"its token and {needed - 1} --draft-tokens need {needed}"
            )
        return self

    @model_validator(mode="after")
    def _check_cpu_isa(self) -> Self:
        if self.cpu_isa and platform.machine() != "x86_64":
            raise StartupError(f"--cpu-isa is for x86-64, and this machine is {platform.machine()}")
        return self

    @model_validator(mode="after")
    def _check_tls_files(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise StartupError("--tls-cert and --tls-key go together")
        return self

    @model_validator(mode="after")
    def _check_thinker_url(self) -> Self:
        """The messages quote neither value, since both may hold a secret."""
        if self.thinker_url and not re.match(r"https?://[^\s/?#]+", self.thinker_url):
            raise StartupError("--thinker-url must start with http:// or https://, as http://127.0.0.1:8080/v1")
        if self.thinker_url and self.chat_template:
            raise StartupError("--chat-template does not work with --thinker-url, whose server applies its own")
        if not re.fullmatch(r"[ -~]*", self.thinker_key):
            raise StartupError("VOXMESH_THINKER_KEY holds a line break or a character that is not ASCII")
        return self

    @property
    def last_turn_seconds(self) -> float:
        """How long a call may take to finish its turn, once a drain's time is up."""
        return min(MAX_LAST_TURN_SECONDS, self.drain_seconds)

    @property
    def has_api_key(self) -> bool:
        return bool(self.api_key or self.api_keys)

    def with_own_key(self) -> Self:
        """Add a key for the program that starts the mesh, if all keys are those of --api-keys."""
        lacks_key = self.api_keys and not self.api_key
        return self.model_copy(update={"api_key": secrets.token_urlsafe()}) if lacks_key else self

    @property
    def redacted_thinker_url(self) -> str:
        """The URL without its user, path and query, any of which may hold a secret."""
        url = urlsplit(self.thinker_url)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}"

    @property
    def max_requests_with_turns(self) -> int:
        return self.max_requests + REQUESTS_PER_CONVERSATION * self.max_conversations

    def device_of(self, stage: Stage) -> str:
        return self.devices.get(stage, self.device)

    def rows(self, stage: Stage) -> int:
        return self.batch_rows.get(stage, self.max_batch_rows)


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    known = {PREFIX + name.upper() for name in [*Settings.model_fields, "config", "server", "tls_ca"]}
    for name in os.environ:
        if name.upper().startswith(PREFIX) and name.upper() not in known:
            raise StartupError(_unknown_setting_message(name, known))
    for name in flags.keys() - Settings.model_fields.keys():
        raise StartupError(_unknown_setting_message(name, set(Settings.model_fields)))
    values = _read_config(config) if config else {}
    values |= EnvSettingsSource(Settings)()
    variables = {name.upper(): value for name, value in os.environ.items()}
    values |= {name: variables[PREFIX + name.upper()] for name in SECRETS if PREFIX + name.upper() in variables}
    values |= {name: value for name, value in flags.items() if value not in (None, ())}
    for name in SECRETS:
        if name in values and not str(values[name]).strip():
            sources = f"--{name.replace('_', '-')}, {PREFIX}{name.upper()} or the config file"
            raise StartupError(f"{name} is empty in {sources}; give it a value, or leave it out")
    try:
        return Settings(**values)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}, got {e['input']!r}" for e in error.errors())
        raise StartupError("; ".join(problems)) from None


def _read_config(path: Path) -> dict[str, Any]:
    values = {}
    for key, value in read_yaml_mapping(path).items():
        name = str(key).replace("-", "_")
        if name not in Settings.model_fields:
            raise StartupError(f"{path}: {_unknown_setting_message(name, set(Settings.model_fields))}")
        if name in values:
            raise StartupError(f"{path}: {name} is set twice")
        if name in SECRETS and not isinstance(value, str | None):
            value = read_yaml_mapping(path, as_text=True).get(key)
            if not isinstance(value, str):
                raise StartupError(f"{path}: {name} takes one {'file name' if name == 'api_keys' else 'value'}")
        values[name] = "" if name in SECRETS and value is None else value
    return {name: value for name, value in values.items() if value is not None}


def _unknown_setting_message(name: str, known: set[str]) -> str:
    near = difflib.get_close_matches(name, known, 1)
    return f"unknown setting {name}" + (f"; did you mean {near[0]}?" if near else "")
