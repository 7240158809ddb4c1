"""The user's own steps, from --hooks. They never run on the gateway's event loop."""

import asyncio
import difflib
import inspect
import logging
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations
from typing import Any

from voxmesh.core.limits import check_messages
from voxmesh.core.settings import Settings
from voxmesh.core.tasks import internal_error
from voxmesh.errors import MeshError, StartupError, TimedOut
from voxmesh.v1.types_pb2 import Media, Message, Part, ToolCall
from voxmesh_services.gateway.routing.callers import CALLER

log = logging.getLogger(__name__)
HOOK_NAMES = ("before_thinker", "filter_text", "after_conversation")
OPTIONAL_PARAMETERS = {"caller", "session"}
MISSPELLING_SIMILARITY = 0.8  # filter_txt is above this, and a helper such as filter_cards is below
MAX_THREADS = 4096  # a thread cannot be stopped, so each call that hangs keeps one


@dataclass
class HookSession:
    """What a hook's `session` parameter gets in a live conversation."""

    id: str
    metadata: dict[str, str] = field(default_factory=dict)


SESSION: ContextVar[HookSession | None] = ContextVar("hook_session", default=None)


class Hooks:
    def __init__(self, settings: Settings) -> None:
        self._timeout_seconds = settings.hook_seconds
        self._hooks = _load_hooks(settings.hooks) if settings.hooks else {}
        self._parameters = {name: _optional_parameters(name, hook) for name, hook in self._hooks.items()}
        self.changes_messages = "before_thinker" in self._hooks
        self.filters_text = "filter_text" in self._hooks
        self.keeps_records = "after_conversation" in self._hooks
        self.unfinished: set[asyncio.Task[None]] = set()  # a drain waits for these
        if self._hooks:
            self._threads = ThreadPoolExecutor(MAX_THREADS, "hook")
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, name="async hooks", daemon=True).start()

    async def before_thinker(self, messages: Sequence[Message]) -> Sequence[Message]:
        dicts = [message_to_dict(message) for message in messages]
        result = await self._call("before_thinker", dicts)
        try:
            changed = [_to_message(fields) for fields in (dicts if result is None else result)]
        except (TypeError, ValueError, LookupError, AttributeError):
            raise MeshError("the hook before_thinker must return a list of messages with role and content") from None
        check_messages(changed)
        return changed

    async def filter_text(self, sentence: str) -> str:
        """The hook gets the sentence without the white space around it, which is kept unless it drops the sentence."""
        words = sentence.strip()
        if not words:
            return sentence
        result = await self._call("filter_text", words)
        if not isinstance(result, str):
            raise MeshError(f"the hook filter_text must return a str, and returned {type(result).__name__}")
        return sentence.replace(words, result, 1) if result else ""

    async def run_to_end(self, work: Coroutine[Any, Any, None]) -> None:
        """Await the work. It goes on if the handler is cancelled, as when its client hangs up."""
        task = asyncio.create_task(work)
        self.unfinished.add(task)
        task.add_done_callback(self.unfinished.discard)
        await asyncio.shield(task)

    async def after_conversation(self, transcript: list[dict[str, Any]]) -> None:
        """No client is left to tell of a failure, so it is logged."""
        try:
            await self._call("after_conversation", transcript)
        except MeshError as error:
            log.error("a conversation's record may be lost: the hook after_conversation ended with %s", error.code)

    async def _call(self, name: str, argument: Any) -> Any:
        context = {"caller": CALLER.get().name, "session": SESSION.get()}
        hook = partial(self._hooks[name], **{parameter: context[parameter] for parameter in self._parameters[name]})

        def call() -> Any:
            with _as_mesh_error(name):
                return hook(argument)

        async def call_async() -> Any:
            with _as_mesh_error(name):
                return await hook(argument)

        if inspect.iscoroutinefunction(hook):
            future = asyncio.run_coroutine_threadsafe(call_async(), self._loop)
        else:
            future = self._threads.submit(call)
        try:
            async with asyncio.timeout(self._timeout_seconds):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            raise TimedOut(f"the hook {name} took over {self._timeout_seconds:g} s (--hook-seconds)") from None


@contextmanager
def _as_mesh_error(name: str) -> Iterator[None]:
    """An exception's own text may quote a user's words or the hook's secrets, so it is neither logged nor sent."""
    try:
        yield
    except MeshError:
        raise
    except asyncio.CancelledError:  # usually because its request has ended
        raise MeshError(f"the hook {name} was cancelled") from None
    except BaseException as error:
        internal_error(f"the hook {name}", error)
        raise MeshError(f"the hook {name} failed with {type(error).__name__}; see the gateway's log") from None


def _load_hooks(path: str) -> dict[str, Callable[..., Any]]:
    """Return the hooks by name. A misspelt one is an error, since the mesh would otherwise serve without its guard."""
    sys.path.append(os.getcwd())
    try:
        target = pkgutil.resolve_name(path)
        target = target() if isinstance(target, type) else target
    except Exception as error:
        raise StartupError(f"cannot load --hooks {path}, as module:name: {type(error).__name__}: {error}") from None
    hooks = {name: getattr(target, name) for name in HOOK_NAMES if hasattr(target, name)}
    missing = {spelling: name for name in HOOK_NAMES if name not in hooks for spelling in _spellings(name)}
    for name in dir(target):
        nearest = difflib.get_close_matches(name.replace("_", "").lower(), missing, 1, MISSPELLING_SIMILARITY)
        if nearest and not name.startswith("_") and callable(getattr(target, name)):
            raise StartupError(
                f"--hooks {path} has {name}, which is not a hook; did you mean {missing[nearest[0]]}? "
                "If it is a helper, start its name with an underscore"
            )
    if not hooks:
        raise StartupError(f"--hooks {path} has none of the methods {', '.join(HOOK_NAMES)}")
    return hooks


def _spellings(name: str) -> list[str]:
    """The name's words joined in each order, so that text_filter counts as a misspelling too."""
    return ["".join(words) for words in permutations(name.split("_"))]


def _optional_parameters(name: str, hook: Callable[..., Any]) -> set[str]:
    if not callable(hook):
        raise StartupError(f"the hook {name} must be a method, and is a {type(hook).__name__}")
    try:
        return OPTIONAL_PARAMETERS.intersection(list(inspect.signature(hook).parameters)[1:])
    except ValueError:  # some built-in functions have no signature
        return set()


def message_to_dict(message: Message) -> dict[str, Any]:
    parts = [part.media if part.HasField("media") else part.text for part in message.parts]
    texts = [part for part in parts if isinstance(part, str)]
    fields: dict[str, Any] = {"role": message.role, "content": "\n".join(texts) if texts == parts else parts}
    if message.tool_calls:
        fields["tool_calls"] = [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in message.tool_calls]
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    return fields


def _to_message(fields: dict[str, Any]) -> Message:
    content = fields["content"]
    parts = [content] if isinstance(content, str) else content
    return Message(
        role=fields["role"],
        parts=[Part(media=part) if isinstance(part, Media) else Part(text=part) for part in parts],
        tool_calls=[ToolCall(**call) for call in fields.get("tool_calls", ())],
        tool_call_id=fields.get("tool_call_id", ""),
    )
