"""Rearranging a conversation into an order that a model takes, without losing a word.

A turn is changed only if it breaks one of the model's rules, and it stays near its place. The prompt of one turn is
then still a prefix of the next one's, which the prefix cache needs.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import Any

from voxmesh.chat.turns import Turn, join_contents

# These texts fill a place where a model demands a turn, or say who wrote a turn that has become the user's.
OPENING = "(The conversation begins.)"
GO_ON = "(Go on.)"
ACKNOWLEDGEMENT = "(Noted.)"
NO_RESULT = "(No result yet.)"
SYSTEM_LABEL = "(An instruction from the system, which the user did not say:)"
RESULT_LABEL = "(The result of an earlier call of {tool}, which the user did not say:)"


@dataclass(frozen=True)
class HistoryRules:
    """What a model takes. By default that is any order of turns."""

    takes_system: bool = True  # as the first turn
    takes_second_system: bool = True  # just after the first
    takes_late_system: bool = True  # after another role's turn
    takes_no_user: bool = True
    takes_assistant_first: bool = True
    takes_assistant_last: bool = True
    takes_repeated_user: bool = True
    takes_repeated_assistant: bool = True
    takes_blank_turn: bool = True
    takes_unanswered_call: bool = True
    takes_detached_result: bool = True  # one that does not directly follow its call
    takes_user_after_result: bool = True
    takes_parallel_calls: bool = True
    takes_text_with_call: bool = True


def fit_history(history: Sequence[Turn], rules: HistoryRules) -> list[Turn]:
    """The given turns are not modified. Media parts keep their order, since placeholders are matched by position."""
    turns = list(history)
    if not rules.takes_blank_turn:
        turns = [turn for turn in turns if not _is_blank(turn)]
    if not rules.takes_detached_result:
        turns = _attach_results(turns)
    if not rules.takes_unanswered_call:
        turns = _answer_calls(turns)
    turns = _place_system_turns(turns, rules)
    if not rules.takes_repeated_user:
        turns = _merge_runs(turns, "user")
    if not rules.takes_repeated_assistant:
        turns = _merge_runs(turns, "assistant")
    if not rules.takes_parallel_calls:
        turns = _split_parallel_calls(turns)
    if not rules.takes_text_with_call:
        turns = _split_text_from_calls(turns)
    return _fill_gaps(turns, rules)


def _has_content(turn: Turn) -> bool:
    content = turn["content"]
    return bool(content.strip() if isinstance(content, str) else content)


def _is_blank(turn: Turn) -> bool:
    return not (_has_content(turn) or turn.get("tool_calls") or turn["role"] == "tool")


def _as_user(turn: Turn, label: str) -> Turn:
    return {"role": "user", "content": join_contents(label, turn["content"])}


@dataclass
class _Exchange:
    """A turn, and the results that directly follow it."""

    turn: Turn
    results: list[Turn] = field(default_factory=list)

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.turn.get("tool_calls", [])

    def pair_results(self) -> tuple[list[tuple[dict[str, Any], Turn]], list[Turn]]:
        """Return each call with its result or a stand-in for one, and the results that answer none of the calls."""
        results_by_id: defaultdict[str, deque[Turn]] = defaultdict(deque)
        for result in self.results:
            results_by_id[result.get("tool_call_id", "")].append(result)
        pairs = []
        for call in self.calls:
            results = results_by_id[call["id"]] or results_by_id[""]
            stand_in = {"role": "tool", "content": NO_RESULT, "tool_call_id": call["id"]}
            pairs.append((call, results.popleft() if results else stand_in))
        paired = {id(result) for _, result in pairs}
        return pairs, [result for result in self.results if id(result) not in paired]


def _exchanges(turns: Sequence[Turn]) -> list[_Exchange]:
    exchanges: list[_Exchange] = []
    for turn in turns:
        if turn["role"] == "tool" and exchanges:
            exchanges[-1].results.append(turn)
        else:
            exchanges.append(_Exchange(turn))
    return exchanges


def _attach_results(turns: Sequence[Turn]) -> list[Turn]:
    """A result moves up to its call, unless the assistant has spoken since. Then it is news, and stays in its place."""
    exchanges: list[_Exchange] = []
    tool_names: dict[str, str] = {}
    caller = _Exchange({})
    unanswered: Counter[str] = Counter()
    for turn in turns:
        if turn["role"] != "tool":
            exchanges.append(_Exchange(turn))
            if turn["role"] == "assistant":
                caller = exchanges[-1]
                unanswered = Counter(call["id"] for call in caller.calls)
                tool_names |= {call["id"]: call["function"]["name"] for call in caller.calls}
            continue
        call_id = turn.get("tool_call_id") or next(iter(unanswered), "")
        if call_id in unanswered and (exchanges[-1] is caller or isinstance(turn["content"], str)):
            unanswered[call_id] -= 1
            if not unanswered[call_id]:
                del unanswered[call_id]
            caller.results.append(turn | {"tool_call_id": call_id} if call_id else turn)
        else:
            exchanges.append(_Exchange(_as_user(turn, RESULT_LABEL.format(tool=tool_names.get(call_id, "a tool")))))
    return [turn for exchange in exchanges for turn in (exchange.turn, *exchange.results)]


def _answer_calls(turns: Sequence[Turn]) -> list[Turn]:
    answered = []
    for exchange in _exchanges(turns):
        given = set(map(id, exchange.results))
        pairs, _ = exchange.pair_results()
        answered += [exchange.turn, *exchange.results, *(result for _, result in pairs if id(result) not in given)]
    return answered


def _num_leading_system_turns(turns: Sequence[Turn]) -> int:
    return len(list(takewhile(lambda turn: turn["role"] == "system", turns)))


def _place_system_turns(turns: Sequence[Turn], rules: HistoryRules) -> list[Turn]:
    """A late one is not moved to the top, where it would lose its moment and change the whole prompt."""
    start = _num_leading_system_turns(turns)
    leading = list(turns[:start])
    rest = list(turns[start:])
    if not rules.takes_late_system:
        rest = [_as_user(turn, SYSTEM_LABEL) if turn["role"] == "system" else turn for turn in rest]
    if leading and not rules.takes_system:
        leading = [_merge(leading) | {"role": "user"}]
    elif leading and not rules.takes_second_system:
        leading = [_merge(leading)]
    return leading + rest


def _merge(turns: Sequence[Turn]) -> Turn:
    merged = turns[0] | {"content": join_contents(*(turn["content"] for turn in turns))}
    calls = [call for turn in turns for call in turn.get("tool_calls", ())]
    return merged | {"tool_calls": calls} if calls else merged


def _merge_runs(turns: Sequence[Turn], role: str) -> list[Turn]:
    merged = []
    for run_role, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        merged += [_merge(run)] if run_role == role else run
    return merged


def _split_parallel_calls(turns: Sequence[Turn]) -> list[Turn]:
    split = []
    for exchange in _exchanges(turns):
        if len(exchange.calls) < 2:
            split += [exchange.turn, *exchange.results]
            continue
        pairs, other_results = exchange.pair_results()
        # The pairs go in the order of their results, which may hold media.
        positions = {id(result): position for position, result in enumerate(exchange.results)}
        ordered = sorted(
            [*pairs, *((None, result) for result in other_results)],
            key=lambda pair: positions.get(id(pair[1]), len(positions)),
        )
        content = exchange.turn["content"]
        first_call = next(call for call, _ in ordered if call)
        split.append({"role": "assistant", "content": content, "tool_calls": [first_call]})
        for call, result in ordered:
            if call and call is not first_call:
                split.append({"role": "assistant", "content": "", "tool_calls": [call]})
            split.append(result)
    return split


def _split_text_from_calls(turns: Sequence[Turn]) -> list[Turn]:
    split = []
    for turn in turns:
        if turn.get("tool_calls") and _has_content(turn):
            split += [{"role": turn["role"], "content": turn["content"]}, turn | {"content": ""}]
        else:
            split.append(turn)
    return split


def _fill_gaps(turns: Sequence[Turn], rules: HistoryRules) -> list[Turn]:
    start = _num_leading_system_turns(turns)
    roles = [turn["role"] for turn in turns[start:]]
    lacks_user = "user" not in roles and not rules.takes_no_user
    opens_wrongly = roles[:1] in (["assistant"], ["tool"]) and not rules.takes_assistant_first
    filled = list(turns[:start])
    if lacks_user or opens_wrongly:
        filled.append({"role": "user", "content": OPENING})
    for turn in turns[start:]:
        filled += _between(filled[-1]["role"] if filled else "", turn["role"], rules)
        filled.append(turn)
    if roles[-1:] == ["assistant"] and not rules.takes_assistant_last:
        filled.append({"role": "user", "content": GO_ON})
    return filled


def _between(role: str, next_role: str, rules: HistoryRules) -> Iterator[Turn]:
    if role == next_role == "assistant" and not rules.takes_repeated_assistant:
        yield {"role": "user", "content": GO_ON}
    if (role, next_role) == ("tool", "user") and not rules.takes_user_after_result:
        yield {"role": "assistant", "content": ACKNOWLEDGEMENT}
