"""Conversations in any order that a live call can leave, in which no word comes twice."""

import itertools
import json
import random
import re

from voxmesh.v1.types_pb2 import Message

KINDS = {"user": 5, "assistant": 4, "calls": 3, "result": 4, "system": 2, "stray result": 0.5, "blank": 0.3}


def random_history(seed, max_messages=9):
    rng = random.Random(seed)
    words = (f"w{number}w" for number in itertools.count())
    unanswered = []
    messages = [Message(role="system", parts=[{"text": next(words)}])] if rng.random() < 0.5 else []
    for kind in rng.choices(list(KINDS), list(KINDS.values()), k=rng.randint(1, max_messages)):
        parts = [{"text": next(words)}]
        if kind == "calls":
            calls = [
                {"id": f"{next(words):x>9}".replace("w", "i"), "name": "f", "arguments": json.dumps({"a": next(words)})}
                for _ in range(rng.choice([1, 1, 2, 3]))
            ]
            unanswered += [call["id"] for call in calls]
            messages.append(Message(role="assistant", parts=rng.choice([parts, []]), tool_calls=calls))
        elif kind == "result" and unanswered:
            call_id = unanswered.pop(rng.randrange(len(unanswered)))
            messages.append(Message(role="tool", parts=parts, tool_call_id=call_id))
        elif kind == "stray result":
            messages.append(Message(role="tool", parts=parts, tool_call_id="forgotten"))
        elif kind == "blank":
            messages.append(Message(role=rng.choice(["user", "assistant"]), parts=[{"text": ""}]))
        else:
            messages.append(Message(role="user" if kind == "result" else kind, parts=parts))
    if not any(part.text for part in messages[-1].parts):  # A blank last message is refused.
        messages.append(Message(role="user", parts=[{"text": next(words)}]))
    return messages


def words_in(value):
    return sorted(re.findall(r"w\d+w", str(value)))
