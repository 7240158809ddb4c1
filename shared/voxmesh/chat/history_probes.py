"""Finding a chat template's `HistoryRules`, by rendering short conversations that each break one rule."""

from collections.abc import Callable, Sequence

from voxmesh.chat.history import HistoryRules
from voxmesh.chat.turns import Turn

# Each word is a turn. A digit is the number of a call, and `text+call1` is one turn that holds both. Each
# conversation is also tried after a system turn.
PROBES = {
    "takes_second_system": ["system user"],
    "takes_late_system": ["user system", "user system user", "user text system user", "user text system text user"],
    "takes_assistant_first": ["text user"],
    "takes_assistant_last": ["user text"],
    "takes_repeated_user": ["user user", "user text user user text user"],
    "takes_repeated_assistant": ["user text text user"],
    "takes_blank_turn": ["user blank user"],
}
CALL_PROBES = {
    "takes_assistant_first": ["call1 result1 text user"],
    "takes_unanswered_call": ["user call1 user"],
    "takes_detached_result": ["user call1 user result1", "user call1 user text result1", "user text result1"],
    "takes_user_after_result": ["user call1 result1 user"],
    "takes_parallel_calls": ["user call1+call2 result1 result2"],
    "takes_text_with_call": ["user text+call1 result1", "user text+call1 result1 text user"],
}
ROLES = {"system": "system", "user": "user", "result": "tool", "text": "assistant", "call": "assistant"}


def find_rules(render: Callable[[Sequence[Turn]], str], has_tool_turns: bool) -> HistoryRules:
    """`render` returns nothing if the template raises. One that leaves out a word does not take the probe either."""

    def takes(probe: str) -> bool:
        turns, words = _conversation(probe)
        rendered = render(turns)
        return all(word in rendered for word in words)

    takes_system = takes("system user")
    rules = {"takes_system": takes_system, "takes_no_user": takes("system" if takes_system else "text")}
    openings = ["", "system "] if takes_system else [""]  # Mistral's templates can lose the system turn.
    for name, probes in [*PROBES.items(), *(CALL_PROBES.items() if has_tool_turns else ())]:
        takes_all = all(takes(opening + probe) for opening in openings for probe in probes)
        rules[name] = rules.get(name, True) and takes_all
    return HistoryRules(**rules)


def _conversation(probe: str) -> tuple[list[Turn], list[str]]:
    """Return the turns, and the words that they hold."""
    turns = []
    words: list[str] = []
    for description in probe.split():
        turn: Turn = {"role": "assistant", "content": ""}
        for item in description.split("+"):
            kind = item.rstrip("12")
            if kind == "blank":
                continue
            call_id = item.removeprefix(kind) * 9  # Mistral's templates demand nine characters.
            words.append(f"word{len(words)}")
            turn["role"] = ROLES[kind]
            if kind == "call":
                function = {"name": "probe", "arguments": {"key": words[-1]}}
                turn.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
            else:
                turn["content"] = words[-1]
            if kind == "result":
                turn["tool_call_id"] = call_id
        turns.append(turn)
    return turns, words
