"""Fixed limits on what one request may hold."""

import json
import re
from collections.abc import Mapping, Sequence

from voxmesh.errors import InvalidInput, TooLarge
from voxmesh.v1.types_pb2 import Capabilities, Hearing, Message, Options, Sampling

OUTPUT_RATE = 24_000
MAX_REQUEST_BYTES = 64 * 2**20
MAX_INFLATION = 20  # a compressed body may grow this many times, beyond its first FREE_INFLATED_BYTES
FREE_INFLATED_BYTES = 8 * 2**20
MAX_PROMPT_CHARACTERS = 1_000_000
MAX_SPEECH_CHARACTERS = 100_000
MAX_PAUSE_SECONDS = 10
MAX_INSTRUCTION_CHARACTERS = 4096  # of how to speak
MAX_VOICE_SAMPLE_BYTES = 16 * 2**20
MAX_VOICE_TRANSCRIPT_CHARACTERS = 2000
MAX_MESSAGES = 2048
MAX_MEDIA_ITEMS = 32
MAX_AUDIO_SECONDS = 600  # of a clip in a prompt
MAX_RECORDING_SECONDS = 4 * 3600  # of a file that is only transcribed
MAX_RECORDING_BYTES = 2 * 2**30
MIN_INPUT_RATE, MAX_INPUT_RATE = 4000, 768_000
MAX_CHANNELS = 64
MAX_LANGUAGES = 256
MAX_HINT_CHARACTERS = 20_000
MAX_IMAGE_PIXELS = 50_000_000
MAX_ASPECT_RATIO = 200
MAX_FRAME_PIXELS = 4096 * 2304
MAX_VIDEO_PIXELS = 16_000_000_000  # in all its frames: two minutes of 1080p at 60 frames a second
MAX_VIDEO_SECONDS = 120
MAX_VIDEO_FRAMES = 240 * MAX_VIDEO_SECONDS
MAX_VIDEO_TOKENS = 16_384
MAX_TURN_SECONDS = 300
MAX_HISTORY_ITEMS = 512
MAX_HISTORY_BYTES = 32 * 2**20
MAX_TOOLS = 128
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 100_000
JSON_BLOCK_BYTES = 2**16
MIN_RATE, MAX_RATE = 8000, 48_000
MIN_SPEED, MAX_SPEED = 0.25, 4
MAX_USER_CHARACTERS = 10_000
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 16
THINKER_SAMPLING = ("min_p", "frequency_penalty", "presence_penalty", "logit_bias")
Ranges = Mapping[str, tuple[float, float]]
OPTION_RANGES: Ranges = {
    "speed": (MIN_SPEED, MAX_SPEED),
    "sample_rate": (MIN_RATE, MAX_RATE),
    "timeout_seconds": (0, 1e9),
    "logprobs": (0, MAX_TOP_LOGPROBS),
}
SAMPLING_RANGES: Ranges = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}

# A little over the request limit, so that a request just past it gets our message and not gRPC's.
GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES + 2**20),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # a client with several gateways pings to find a dead one
    ("grpc.so_reuseport", 0),  # or a second server would silently share a port that is in use
]


def check_size(what: str, size: float, limit: int, unit: str) -> None:
    if size > limit:
        raise TooLarge(f"{what} is over the limit of {limit:,} {unit}")


def check_audio_format(rate: int, num_channels: int = 1) -> None:
    """A resampler's filter grows with a high rate, and its output with a low one."""
    if not MIN_INPUT_RATE <= rate <= MAX_INPUT_RATE:
        raise InvalidInput(f"the audio's sample rate must be from {MIN_INPUT_RATE:,} to {MAX_INPUT_RATE:,} Hz")
    if not 1 <= num_channels <= MAX_CHANNELS:
        raise InvalidInput(f"the audio must have 1 to {MAX_CHANNELS} channels")


def check_voice_sample_bytes(num_bytes: int) -> None:
    """A large file is nearly always a long recording, so it gets the same status as one."""
    if num_bytes > MAX_VOICE_SAMPLE_BYTES:
        raise InvalidInput(f"the voice sample is too long: it is over the limit of {MAX_VOICE_SAMPLE_BYTES:,} bytes")


def check_json_values(what: str, text: bytes) -> None:
    """Refuse JSON with too many values. Call it before a parser, which may turn three bytes into a kilobyte.

    It counts the commas and opening brackets outside strings. It works in blocks, so other threads run meanwhile.
    """
    if len(text) <= MAX_JSON_VALUES:
        return
    num_values = 0
    num_quotes = 0
    block = b""
    for start in range(0, len(text), JSON_BLOCK_BYTES):
        open_escape = b"\\" if block.endswith(b"\\") else b""
        block = open_escape + text[start : start + JSON_BLOCK_BYTES]
        if b"\\" in block:
            block = block.replace(b"\\\\", b"").replace(b'\\"', b"")
        pieces = block.split(b'"') if b'"' in block else [block]
        outside_strings = b"".join(pieces[num_quotes % 2 :: 2])
        num_quotes += len(pieces) - 1
        num_values += sum(map(outside_strings.count, b",[{"))
        # A value and its key have at most four quotes, so more of those are no JSON, and end the count early.
        check_size(what, max(num_values, num_quotes // 4), MAX_JSON_VALUES, "JSON values")


def check_options(options: Options) -> None:
    if options.text_format not in ("", "markdown", "plain"):
        raise InvalidInput(f"text_format must be markdown or plain, got {options.text_format!r:.40}")
    _check_sampling(options.thinker)
    _check_sampling(options.talker, prefix="talker.")
    for descriptor, _ in options.talker.ListFields():
        if descriptor.name in THINKER_SAMPLING:
            raise InvalidInput(f"talker.{descriptor.name}: only the thinker takes this option")
    for field in ("max_tokens", "max_frames"):
        if options.HasField(field) and getattr(options, field) < 1:
            raise InvalidInput(f"{field} must be at least 1")
    if len(options.stop) > MAX_STOP_STRINGS:
        raise InvalidInput(f"stop takes at most {MAX_STOP_STRINGS} strings")
    if not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in options.stop):
        raise InvalidInput(f"each stop string must have 1 to {MAX_STOP_CHARACTERS} characters")
    _check_ranges(options, OPTION_RANGES)
    if not re.fullmatch("([a-z]{2,3})?", options.language):
        raise InvalidInput(f"language must be an ISO 639-1 code such as en, got {options.language!r:.40}")
    if not re.fullmatch("[a-z]{0,20}", options.reasoning_effort):
        raise InvalidInput(f"reasoning_effort must be a word such as low or high, got {options.reasoning_effort!r:.40}")
    check_size("user", len(options.user), MAX_USER_CHARACTERS, "characters")
    _check_hearing(options.hearing)
    _check_json_object("the contents of the JSON schema", options.json_format.schema)
    _check_json_object("chat_template_kwargs", options.chat_template_kwargs)
    check_size("tools", len(options.tools), MAX_TOOLS, "tools")
    check_size("tools", sum(tool.ByteSize() for tool in options.tools), MAX_PROMPT_CHARACTERS, "bytes")
    for tool in options.tools:
        if not tool.name:
            raise InvalidInput("each tool needs a name")
        _check_json(f"the parameters of the tool {tool.name!r:.60}", tool.parameters)
    names = [tool.name for tool in options.tools]
    if (options.tool_required and not names) or options.required_tool not in ("", *names):
        raise InvalidInput("tool_choice asks for a tool that is not among the tools")


def _check_ranges(message: Options | Sampling, ranges: Ranges, prefix: str = "") -> None:
    """Check only the fields that are set."""
    given = {descriptor.name: value for descriptor, value in message.ListFields()}
    for name, (minimum, maximum) in ranges.items():
        if name in given and not minimum <= given[name] <= maximum:
            raise InvalidInput(f"{prefix}{name} must be from {minimum} to {maximum:.0f}")


def _check_sampling(sampling: Sampling, prefix: str = "") -> None:
    if sampling.top_k < 0:
        raise InvalidInput(f"{prefix}top_k must not be negative")
    _check_ranges(sampling, SAMPLING_RANGES, prefix)
    check_size("logit_bias", len(sampling.logit_bias), MAX_LOGIT_BIASES, "tokens")
    if not all(-100 <= bias <= 100 for bias in sampling.logit_bias.values()):
        raise InvalidInput("each logit_bias must be from -100 to 100")


def _check_hearing(hearing: Hearing) -> None:
    if not 0 <= hearing.temperature <= 1:
        raise InvalidInput("a transcription's temperature must be from 0 to 1")
    if hearing.timestamps not in ("", "segment", "word"):
        raise InvalidInput(f"timestamps must be segment or word, got {hearing.timestamps!r:.40}")
    if hearing.track < 0:
        raise InvalidInput("track counts from 1")
    check_size("languages", len(hearing.languages), MAX_LANGUAGES, "codes")
    for language in hearing.languages:
        if not re.fullmatch("[a-z]{2,3}", language):
            raise InvalidInput(f"languages must be ISO 639-1 codes such as en, got {language!r:.40}")
    num_characters = len(hearing.prompt) + sum(1 + len(keyword) for keyword in hearing.keywords)
    check_size("the prompt with its keywords", num_characters, MAX_HINT_CHARACTERS, "characters")


def check_recognizer_supports(hearing: Hearing, model: str, capabilities: Capabilities) -> None:
    """Refuse the options that the recogniser lacks. A prompt is never refused, since some clients always send one."""
    if hearing.translate and not capabilities.translates:
        raise InvalidInput(f"{model} cannot translate; a multilingual Whisper can")
    if hearing.keywords and not capabilities.takes_prompt:
        raise InvalidInput(f"keywords: {model} cannot be guided by text")
    if hearing.temperature and not capabilities.takes_temperature:
        raise InvalidInput(f"temperature must be 0: {model} does not sample")
    if hearing.timestamps == "word" and not capabilities.gives_tokens:
        raise InvalidInput(f"{model} gives no word timestamps")
    if hearing.logprobs and not capabilities.gives_tokens:
        raise InvalidInput(f"{model} gives no logprobs")


def _check_json_object(what: str, text: str) -> None:
    if not text:
        return
    check_size(what, len(text), MAX_PROMPT_CHARACTERS, "characters")
    _check_json(what, text)
    if not text.lstrip().startswith("{"):
        raise InvalidInput(f"{what} must be a JSON object")


def _check_json(what: str, text: str) -> None:
    check_json_values(what, text.encode())
    try:
        level = [json.loads(text or "{}")]
        json.dumps(level, ensure_ascii=False).encode()  # an escape can spell half a surrogate pair
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} are not valid JSON: {error}") from None
    for _ in range(MAX_JSON_DEPTH):
        containers = (value for value in level if isinstance(value, dict | list))
        level = [child for value in containers for child in (value.values() if isinstance(value, dict) else value)]
        if not level:
            return
    raise TooLarge(f"{what} are nested over {MAX_JSON_DEPTH} deep")


def check_message(name: str, message: Message) -> None:
    if message.role not in ("system", "user", "assistant", "tool"):
        raise InvalidInput(f"{name}.role must be system, user, assistant or tool, got {message.role!r:.40}")
    for call in message.tool_calls:
        _check_json(f"the arguments of {name}'s tool call", call.arguments)


def check_messages(messages: Sequence[Message]) -> int:
    """Check a conversation against the limits, and return its number of media parts."""
    check_size("the conversation", len(messages), MAX_MESSAGES, "messages")
    if not messages:
        raise InvalidInput("messages must not be empty")
    tool_call_bytes = sum(call.ByteSize() for message in messages for call in message.tool_calls)
    check_size("the tool calls", tool_call_bytes, MAX_PROMPT_CHARACTERS, "bytes")
    for index, message in enumerate(messages):
        check_message(f"messages[{index}]", message)
    last = messages[-1]
    has_content = last.tool_calls or any(part.HasField("media") or part.text.strip() for part in last.parts)
    if last.role != "tool" and not has_content:
        raise InvalidInput("the last message is blank")
    parts = [part for message in messages for part in message.parts]
    check_size("the prompt", sum(len(part.text) for part in parts), MAX_PROMPT_CHARACTERS, "characters")
    media = sum(part.HasField("media") for part in parts)
    check_size("the prompt", media, MAX_MEDIA_ITEMS, "media items")
    return media


def check_pause(seconds: float) -> None:
    check_size("a pause", int(seconds), MAX_PAUSE_SECONDS, "seconds")
