"""A conversation as it reaches a thinker."""

from collections.abc import Sequence

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import check_messages
from voxmesh.errors import InvalidInput
from voxmesh.v1.types_pb2 import Message


def split_prompt(inputs: Sequence[Chunk]) -> tuple[Sequence[Message], Sequence[Chunk]]:
    """From a thinker's input chunks to the checked messages, and the encoder's output for each media part."""
    if not inputs or inputs[0].kind != "prompt" or any(chunk.kind == "prompt" for chunk in inputs[1:]):
        raise InvalidInput("expected one chunk of kind prompt, then one for each of its media parts")
    prompt, *media = inputs
    num_parts = check_messages(prompt.messages)
    if num_parts != len(media):
        raise InvalidInput(f"the prompt has {num_parts} media parts, but {len(media)} media chunks came")
    return prompt.messages, media


def join_transcripts(messages: Sequence[Message], transcripts: Sequence[str]) -> list[str]:
    """Each message's text, with the next transcript in the place of each media part."""
    remaining = iter(transcripts)
    return [
        "\n".join([next(remaining) if part.HasField("media") else part.text for part in message.parts])
        for message in messages
    ]


def append_message(messages: list[Message], message: Message) -> None:
    """In Realtime and Responses each call is an item, but a template takes a reply's words and calls as one message.

    No message is changed, since a history shares them.
    """
    is_only_calls = message.tool_calls and not any(part.text for part in message.parts)
    if is_only_calls and messages and messages[-1].role == "assistant":
        reply = messages.pop()
        message = Message(role="assistant", parts=reply.parts, tool_calls=[*reply.tool_calls, *message.tool_calls])
    messages.append(message)
