"""All that turn detection knows of the conversation around it."""

from collections.abc import Sequence
from typing import Protocol

from voxmesh.v1.live_pb2 import LiveEvent
from voxmesh_services.gateway.live.agreement import TimedWord
from voxmesh_services.gateway.live.history import Entry


class TurnEvents(Protocol):
    def emit(self, event: LiveEvent, /) -> None:
        """Send an event to the client."""

    def on_turn_started(self) -> None:
        """A sound is now known to be a turn."""

    def on_words(self, item_id: str, words: Sequence[TimedWord], is_first: bool) -> None:
        """More words of the open turn's transcript are confirmed."""

    def on_pause(self, turn: Entry) -> None:
        """The caller has paused. If this pause ends the turn, `on_turn_ended` gets the same entry."""

    def on_pause_cancelled(self) -> None:
        """Any work that was started for a pause is void."""

    def on_turn_ended(self, turn: Entry) -> None: ...

    def on_turn_reopened(self, turn: Entry) -> None:
        """The caller has continued a turn that had ended, and `can_retract` allowed that."""


class AssistantState(Protocol):
    @property
    def is_talking(self) -> bool: ...

    @property
    def is_uninterruptible(self) -> bool: ...

    @property
    def expects_answer(self) -> bool:
        """Whether the assistant has just asked a question."""

    @property
    def speculative_reply_is_ready(self) -> bool | None:
        """None means that no reply was started for the pause."""

    @property
    def has_sent_output(self) -> bool:
        """Whether the caller has received any of the current reply."""

    def can_retract(self, turn: Entry) -> bool: ...
