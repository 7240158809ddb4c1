"""Hooks that do what the text asks of them."""

import asyncio
import itertools
import json
import sys
import threading
from pathlib import Path

from voxmesh.errors import InvalidInput

calls = itertools.count()


class Moody:
    def before_thinker(self, messages, session):
        question = messages[-1]["content"]
        if question == "whose session":
            raise InvalidInput(f"{session.id} of {session.metadata['customer']}" if session else "no session")
        if question == "hang":
            threading.Event().wait()
        if question == "fail":
            raise KeyError("a secret of the hook's")
        if question == "exit":
            sys.exit(1)
        if question == "refuse":
            raise InvalidInput("we do not talk about that")
        if question == "junk":
            return "not messages"
        messages[-1]["content"] = question.replace("France", "Italy")
        return messages

    async def filter_text(self, sentence):
        if "hang" in sentence:
            await asyncio.Event().wait()
        if "nothing" in sentence:
            return None
        if "Drop" in sentence:
            return ""
        return sentence.replace("Rome", "a secret").replace("COUNT", str(next(calls)))

    def after_conversation(self, transcript, session):
        if path := session.metadata.get("save_as"):
            Path(f"{path}.part").write_text(json.dumps([session.id, transcript]))
            Path(f"{path}.part").rename(path)
