"""Recording in an utterance what its clause had that was not spoken."""

import unicodedata
from collections.abc import Collection

from voxmesh.reading.scripts import main_script, script_name, script_runs
from voxmesh.v1.types_pb2 import SkippedText, Utterance


def count_characters(text: str) -> int:
    return len("".join(text.split()))


def whole_utterance(clause: str) -> Utterance:
    return Utterance(characters=count_characters(clause))


def utterance_in_place_of(clause: str, announcement: str) -> Utterance:
    """The clause is markup, for which only the announcement is spoken, if there is one."""
    return _partial_utterance(clause, announcement, SkippedText(text=clause, reason="markup"))


def utterance_without_scripts(clause: str, scripts: Collection[str]) -> Utterance:
    """The numbers and marks around skipped words were spoken, unless most of the clause was skipped."""
    skips_numbers = main_script(clause) in scripts
    spoken = skipped = ""
    for script, run in script_runs(clause):
        if script not in scripts:
            spoken += run
        elif skips_numbers:
            skipped += run
        else:
            letters = [index for index, character in enumerate(run) if unicodedata.category(character)[0] in "LM"]
            start, end = (letters[0], letters[-1] + 1) if letters else (0, 0)
            spoken += run[:start] + run[end:]
            skipped += f"{run[start:end]} "
    names = sorted(map(script_name, scripts))
    return _partial_utterance(clause, spoken, SkippedText(text=skipped, reason="script", scripts=names))


def _partial_utterance(clause: str, transcript: str, skipped: SkippedText) -> Utterance:
    return Utterance(
        characters=count_characters(transcript),
        transcript=" ".join(transcript.split()),
        written_characters=count_characters(clause),
        skipped=skipped,
    )
