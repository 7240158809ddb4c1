"""The settings that the holder of a client secret may not change, and those that it may not read."""

from collections.abc import Collection, Sequence
from typing import Self

from voxmesh.errors import Forbidden, InvalidInput
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.api.realtime.requests import CLEARED_BY_NULL, Session

GROUPS = ("audio", "audio.input", "audio.output")  # each field inside these is a setting of its own
# Each of these could override the instructions or the tools, so they are locked together.
PROMPT_SETTINGS = {"instructions", "tools", "tool_choice", "chat_template_kwargs", "logit_bias"}
# A client needs these to take part in the conversation, or can tell them from it.
READABLE_SETTINGS = {
    "type",
    "output_modalities",
    "max_output_tokens",
    "audio.input.format",
    "audio.input.turn_detection",
    "audio.output.format",
    "audio.output.voice",
    "audio.output.speed",
}


class Locked(Forbidden):
    def __init__(self, what: str) -> None:
        super().__init__(f"the client secret does not allow {what}. The server that makes it can, with `unlocked`")


def _by_path(session: Json, prefix: str = "") -> Json:
    """Flatten a session to the settings that it gives, under paths such as `audio.output.voice`."""
    settings: Json = {}
    for name, value in session.items():
        if prefix + name in GROUPS and isinstance(value, dict):
            settings |= _by_path(value, f"{prefix}{name}.")
        elif value is not None or name in CLEARED_BY_NULL:
            settings[prefix + name] = value
    return settings


def _without(session: Json, paths: Collection[str], prefix: str = "") -> Json:
    kept = {}
    for name, value in session.items():
        if prefix + name in GROUPS and isinstance(value, dict):
            kept[name] = _without(value, paths, f"{prefix}{name}.")
        elif prefix + name not in paths:
            kept[name] = value
    return kept


class SessionLocks:
    def __init__(self, locked: Collection[str]) -> None:
        self.locked = set(locked)
        self._hidden = self.locked - READABLE_SETTINGS

    @classmethod
    def for_secret(cls, server_settings: Json, unlocked: Sequence[str]) -> Self:
        """Lock the server's settings, except at the paths in `unlocked`, where `*` stands for all."""
        known = {"*", *Session.model_fields, *_by_path(Session().model_dump())} - set(GROUPS)
        for path in unlocked:
            if path not in known:
                raise InvalidInput(f"unlocked: {path!r:.60} is not a setting such as tools or audio.output.voice")
        locked = set(_by_path(server_settings)) - {"model"}  # the mesh serves its one model under any name
        if locked & {"instructions", "tools"}:
            locked |= PROMPT_SETTINGS
        return cls(() if "*" in unlocked else locked - set(unlocked))

    @property
    def hides_prompt(self) -> bool:
        return bool(self.locked & {"instructions", "tools"})

    def readable(self, session: Json) -> Json:
        return _without(session, self._hidden)

    def apply(self, session: Session, changes: Json) -> tuple[Session, list[str]]:
        """Return the session with the allowed changes, and the paths of the changes that were left out.

        A readable setting may be repeated. A hidden one is always reported, so that a guess at it learns nothing.
        """
        skipped = self.locked & _by_path(changes).keys()
        if readable := skipped - self._hidden:
            current = _by_path(session.model_dump())
            requested = _by_path(session.updated(self.readable(changes)).model_dump())
            skipped -= {path for path in readable if requested[path] == current[path]}
        return session.updated(_without(changes, self.locked)), sorted(skipped)
