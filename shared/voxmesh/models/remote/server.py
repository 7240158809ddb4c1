"""The connection to the server. Whatever goes wrong there becomes a `MeshError` that holds no secret."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError
from pydantic import ValidationError
from yarl import URL

from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, MeshError, Overloaded, Reason, StartupError, TimedOut, UpstreamFailed
from voxmesh.models.remote.protocol import CompletionChunk, Json

MAX_LINE_BYTES = 2**22
MAX_ERROR_BYTES = 2**16
MAX_ERROR_CHARACTERS = 500
# OpenAI and llama.cpp give it a code. vLLM and SGLang say it only in words.
CONTEXT_FULL = re.compile(r"context[ _](length|size|window|full)|maximum model length", re.IGNORECASE)


class ParameterRenamed(Exception):
    """The server wants max_completion_tokens in place of max_tokens, as OpenAI's reasoning models do."""


class Server:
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
        self._name = f"the thinker's server at {settings.thinker_url_shown}"
        self._key = settings.thinker_key
        self._secrets = [secret for secret in (self._key, url.password, url.raw_query_string) if secret]
        self._silence_seconds = settings.thinker_seconds
        self._model = settings.thinker if "thinker" in settings.model_fields_set else ""
        self._max_tokens_name = "max_tokens"

    @property
    def model(self) -> str:
        """Empty until the first request, if --thinker does not name it."""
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

    async def stream(self, body: Json) -> AsyncGenerator[CompletionChunk, None]:
        """Closing it closes the connection, which is how a server learns to stop."""
        with self._translated():
            async with asyncio.timeout(self._silence_seconds):
                self._model = self._model or await self._first_model()
                response = await self._post_with_retry(body)
            async with response:
                if response.content_type == "application/json":
                    raise UpstreamFailed(f"{self._name} answered with one JSON body, and not a stream of events")
                while data := await self._next_data(response):
                    if data == b"[DONE]":
                        return
                    chunk = CompletionChunk.model_validate_json(data)
                    if chunk.error:
                        raise self._error(500, chunk.error)
                    yield chunk

    def cut_off(self) -> MeshError:
        return UpstreamFailed(f"{self._name} broke off before the reply's end")

    async def _next_data(self, response: aiohttp.ClientResponse) -> bytes:
        """Empty at the end. Comments, which servers send to keep a connection open, do not count as progress."""
        async with asyncio.timeout(self._silence_seconds):
            async for line in response.content:
                if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()):
                    return data
        return b""

    async def _first_model(self) -> str:
        async with self._session.get(self._models_url, allow_redirects=False) as response:
            await self._raise_for_status(response)
            try:
                return str(json.loads(await response.read())["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise UpstreamFailed(f"{self._name} lists no model; name one with --thinker") from None

    async def _post_with_retry(self, body: Json) -> aiohttp.ClientResponse:
        try:
            return await self._post(body)
        except ParameterRenamed:
            self._max_tokens_name = "max_completion_tokens"
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
            pass  # it may have closed a kept connection just as we used it
        return await self._post(body)

    async def _post(self, body: Json) -> aiohttp.ClientResponse:
        body = body | {"model": self._model}
        if "max_tokens" in body:
            body[self._max_tokens_name] = body.pop("max_tokens")
        response = await self._session.post(self._chat_url, json=body, allow_redirects=False)
        await self._raise_for_status(response, sent_max_tokens="max_tokens" in body)
        return response

    async def _raise_for_status(self, response: aiohttp.ClientResponse, sent_max_tokens: bool = False) -> None:
        if response.status == 200:
            return
        async with response:
            text = (await response.content.read(MAX_ERROR_BYTES)).decode(errors="replace")
        try:
            parsed = json.loads(text)
            error = parsed.get("error") or parsed
        except (ValueError, AttributeError):
            error = text
        unsupported = isinstance(error, dict) and error.get("code") == "unsupported_parameter"
        if sent_max_tokens and unsupported and error.get("param") == "max_tokens":
            raise ParameterRenamed
        raise self._error(response.status, error)

    def _error(self, status: int, error: Any) -> MeshError:
        if status in (401, 403):  # its message may quote a part of the key
            return UpstreamFailed(f"{self._name} refused the mesh's key with status {status}; set VOXMESH_THINKER_KEY")
        said = str(error.get("message") or error.get("detail") or error) if isinstance(error, dict) else str(error)
        for secret in self._secrets:
            said = said.replace(secret, "[hidden]")
        said = " ".join(said.split())[:MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
        if status == 429:
            return Overloaded(f"{self._name} is over its rate limit (status 429): {said}")
        if CONTEXT_FULL.search(str(error)):
            return InvalidInput(f"the prompt is too long for {self._name}: {said}", reason=Reason.CONTEXT_FULL)
        if status in (400, 413, 422):
            return InvalidInput(f"{self._name} refused the request: {said}")
        if status < 500:
            return UpstreamFailed(f"{self._name} gave status {status}; check --thinker-url and --thinker: {said}")
        return UpstreamFailed(f"{self._name} failed with status {status}: {said}")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """aiohttp's own messages quote the URL and the headers, so none is passed on."""
        try:
            yield
        except TimeoutError:
            raise TimedOut(f"{self._name} sent nothing for {self._silence_seconds:g} s (--thinker-seconds)") from None
        except aiohttp.ClientConnectorError as error:
            raise UpstreamFailed(f"cannot connect to {self._name}: {error.os_error}") from None
        except (ValidationError, HttpProcessingError, aiohttp.ClientResponseError):
            raise UpstreamFailed(f"{self._name} sent something that is not a chat completion chunk") from None
        except aiohttp.ClientError:
            raise self.cut_off() from None
