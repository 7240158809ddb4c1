"""The connection to the server. Whatever goes wrong there becomes a `MeshError` that holds no secret.

The `openai` client would replace little of this. It puts no limit on the size of an event or of an error's body, and
its read timeout restarts at each keep-alive comment, so a stalled server would never time out.
"""

import asyncio
import math
import re
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property
from typing import Any, TypeVar

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError
from pydantic import BaseModel
from pydantic_core import from_json
from yarl import URL

from voxmesh.chat.turns import Turn
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, MeshError, Overloaded, Reason, StartupError, TimedOut, UpstreamFailed
from voxmesh.models.remote.protocol import CompletionChunk, Json, ModelList

MAX_LINE_BYTES = 2**22
MAX_JSON_VALUES = 2**17  # in one event; each takes up to 500 bytes once it is parsed
MAX_ERROR_BYTES = 2**16
MAX_ERROR_CHARACTERS = 500
MAX_RETRY_AFTER_SECONDS = 86_400
HISTORY_REFUSED_STATUSES = (400, 422, 500)  # llama.cpp answers 500 when its chat template raises
# These are OpenAI's finish reasons, and other servers' names for stop. Any other, such as vLLM's abort, is a failure.
FINISH_REASONS = ("stop", "tool_calls", "length", "content_filter", "eos", "eos_token", "stop_sequence", "end_turn")
CONTEXT_FULL_CODES = ("context_length_exceeded", "exceed_context_size_error")  # OpenAI's code, and llama.cpp's type
# vLLM and SGLang have no code for a full context, so only their message shows it.
CONTEXT_FULL_MESSAGE = re.compile(r"context[ _](length|size|window|full)|maximum model length", re.IGNORECASE)
Parsed = TypeVar("Parsed", bound=BaseModel)


class UpstreamServer:
    def __init__(self, settings: Settings) -> None:
        try:
            url = URL(settings.thinker_url)
        except ValueError:
            raise StartupError("--thinker-url is not a valid URL") from None
        if url.user and settings.thinker_key:
            raise StartupError("give either a user in --thinker-url or VOXMESH_THINKER_KEY, not both")
        path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._chat_url = url.with_path(f"{path}/chat/completions", keep_query=True)
        self._models_url = url.with_path(f"{path}/models", keep_query=True)
        self._name = f"the thinker's server at {settings.redacted_thinker_url}"
        self._key = settings.thinker_key
        self._secrets = [secret for secret in (self._key, url.password, url.raw_query_string) if secret]
        self._timeout_seconds = settings.thinker_seconds
        self._model = settings.thinker if "thinker" in settings.model_fields_set else ""
        self._max_tokens_name = "max_tokens"

    @property
    def model(self) -> str:
        """The model's name. Without --thinker it is empty until the first request."""
        return self._model

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=MAX_LINE_BYTES,
            trust_env=True,
        )

    async def close(self) -> None:
        await self._session.close()

    async def stream(self, options: Json, arrangements: Iterable[list[Turn]]) -> AsyncGenerator[CompletionChunk, None]:
        """Closing the generator closes the connection, which makes the server stop generating."""
        with self._as_mesh_errors():
            async with asyncio.timeout(self._timeout_seconds):
                self._model = self._model or await self._first_model()
                response = await self._post_until_taken(options, arrangements)
            async with response:
                if response.content_type == "application/json":
                    raise UpstreamFailed(f"{self._name} answered with one JSON body, and not a stream of events")
                has_finished = False
                progressed_at = time.monotonic()
                while data := await self._next_data(response, progressed_at):
                    chunk = _parse(CompletionChunk, data)
                    if chunk.error:
                        raise self._error(500, chunk.error)
                    for reason in filter(None, (choice.finish_reason for choice in chunk.choices or ())):
                        if reason not in FINISH_REASONS:
                            detail = self._redacted_message(reason)
                            raise UpstreamFailed(f"{self._name} ended the reply with the finish reason {detail!r}")
                        has_finished = True
                    if chunk.num_characters:
                        progressed_at = time.monotonic()
                    yield chunk
            if not has_finished:
                raise self._truncated_reply_error()

    def _truncated_reply_error(self) -> MeshError:
        return UpstreamFailed(f"{self._name} broke off before the reply's end")

    async def _next_data(self, response: aiohttp.ClientResponse, progressed_at: float) -> bytes:
        """The next event's data, or nothing at the stream's end. Keep-alives do not restart the timeout."""
        async with asyncio.timeout(progressed_at + self._timeout_seconds - time.monotonic()):
            async for line in response.content:
                if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()):
                    return b"" if data == b"[DONE]" else data
        return b""

    async def _first_model(self) -> str:
        async with self._session.get(self._models_url, allow_redirects=False) as response:
            if response.status != 200:
                raise self._refusal(response, await _read_error(response))
            try:
                return _parse(ModelList, await _read_up_to(response, MAX_LINE_BYTES)).data[0].id
            except ValueError:
                raise UpstreamFailed(f"{self._name} lists no model; name one with --thinker") from None

    async def _post_until_taken(self, options: Json, arrangements: Iterable[list[Turn]]) -> aiohttp.ClientResponse:
        """No server tells what its template takes, or has a code for a refused history, so each order is tried."""
        for turns in arrangements:
            response, error = await self._post_with_retry(options | {"messages": turns})
            if response.status == 200:
                return response
            refusal = self._refusal(response, error)
            if response.status not in HISTORY_REFUSED_STATUSES or refusal.reason or refusal.retry_after_seconds:
                break
        raise refusal

    async def _post_with_retry(self, body: Json) -> tuple[aiohttp.ClientResponse, Any]:
        try:
            return await self._post(body)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
            return await self._post(body)  # the server may have closed a pooled connection just as we reused it

    async def _post(self, body: Json) -> tuple[aiohttp.ClientResponse, Any]:
        """Return the response, and its error unless the status is 200."""
        body = body | {"model": self._model}
        if "max_tokens" in body:
            body[self._max_tokens_name] = body.pop("max_tokens")
        response = await self._session.post(self._chat_url, json=body, allow_redirects=False)
        if response.status == 200:
            return response, None
        error = await _read_error(response)
        is_unsupported = isinstance(error, dict) and error.get("code") == "unsupported_parameter"
        if is_unsupported and error.get("param") == "max_tokens" and "max_tokens" in body:
            self._max_tokens_name = "max_completion_tokens"  # as OpenAI's reasoning models want
            return await self._post(body)
        return response, error

    def _refusal(self, response: aiohttp.ClientResponse, error: Any) -> MeshError:
        refusal = self._error(response.status, error)
        refusal.retry_after_seconds = _retry_after_seconds(response.headers.get("Retry-After", ""))
        return refusal

    def _redacted_message(self, error: Any) -> str:
        if isinstance(error, dict):
            error = error.get("message") or error.get("detail") or error
        message = str(error)
        for secret in self._secrets:
            message = message.replace(secret, "[hidden]")
        return " ".join(message.split())[:MAX_ERROR_CHARACTERS]

    def _error(self, status: int, error: Any) -> MeshError:
        if status in (401, 403):  # the server's message may quote a part of the key
            return UpstreamFailed(f"{self._name} refused the mesh's key with status {status}; set VOXMESH_THINKER_KEY")
        detail = self._redacted_message(error)
        if status == 429:
            return Overloaded(f"{self._name} is over its rate limit (status 429): {detail}")
        if _is_context_full(error):
            return InvalidInput(f"the prompt is too long for {self._name}: {detail}", reason=Reason.CONTEXT_FULL)
        if status in (400, 413, 422):
            return InvalidInput(f"{self._name} refused the request: {detail}")
        if status < 500:
            return UpstreamFailed(f"{self._name} gave status {status}; check --thinker-url and --thinker: {detail}")
        return UpstreamFailed(f"{self._name} failed with status {status}: {detail}")

    @contextmanager
    def _as_mesh_errors(self) -> Iterator[None]:
        """aiohttp's own messages quote the URL and the headers, so none is passed on."""
        try:
            yield
        except TimeoutError:
            raise TimedOut(f"{self._name} sent nothing for {self._timeout_seconds:g} s (--thinker-seconds)") from None
        except aiohttp.ClientConnectorError as error:
            raise UpstreamFailed(f"cannot connect to {self._name}: {error.os_error}") from None
        except (ValueError, HttpProcessingError, aiohttp.ClientResponseError):
            raise UpstreamFailed(f"{self._name} sent something that is not a chat completion chunk") from None
        except aiohttp.ClientError:
            raise self._truncated_reply_error() from None


def _parse(model: type[Parsed], data: bytes) -> Parsed:
    if sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise ValueError("too many JSON values")
    return model.model_validate_json(data)


async def _read_up_to(response: aiohttp.ClientResponse, num_bytes: int) -> bytes:
    try:
        return await response.content.readexactly(num_bytes)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial


async def _read_error(response: aiohttp.ClientResponse) -> Any:
    """Pydantic's parser refuses deep nesting and lone surrogates, which could be neither printed nor sent on."""
    async with response:
        body = await _read_up_to(response, MAX_ERROR_BYTES)
    try:
        parsed = from_json(body)
        return parsed.get("error") or parsed
    except (ValueError, AttributeError):
        return body.decode(errors="replace")


def _retry_after_seconds(header: str) -> int:
    """The header holds seconds or a date. Anything else gives 0."""
    try:
        date = parsedate_tz(header)
        seconds = math.ceil(mktime_tz(date) - time.time() if date else float(header))
    except (ValueError, OverflowError):
        return 0
    return min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)


def _is_context_full(error: Any) -> bool:
    if isinstance(error, dict) and any(error.get(key) in CONTEXT_FULL_CODES for key in ("code", "type")):
        return True
    return bool(CONTEXT_FULL_MESSAGE.search(str(error)))
