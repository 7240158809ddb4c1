"""Who made the current request."""

from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Caller:
    name: str = ""
    """The name of its API key; empty where keys have no names."""
    max_requests: int | None = None
    max_conversations: int | None = None
    key_digest: str = field(default="", repr=False)
    secret_id: str = ""
    """Set if it came with a client secret that this key made."""
    secret_voice: str = ""
    """The voice in that secret's session."""


# Each port sets it once it has checked the key, and the tasks that a request starts inherit it.
CALLER: ContextVar[Caller] = ContextVar("caller", default=Caller())  # noqa: B039 (it is frozen)
