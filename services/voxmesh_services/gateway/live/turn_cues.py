"""What a caller's words say about taking turns: whether they have finished, and whether they mean to interrupt."""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from voxmesh.transcripts.segments import SENTENCE_END, UNSPACED_SCRIPT

Overlap = Literal["interruption", "acknowledgement", "noise"]

# English words on which a sentence seldom ends.
DANGLING_WORD = re.compile(
    r"a|an|the|my|your|our|their|its|any|every|very|and|but|or|if|whether|because|although|unless|than|as"
    r"|of|to|for|with|from|at|by|in|on|into|about|between|without|is|are|was|were|i|we|i'm|i'd|i'll|uh|um|er"
)
HUM = r"[mh]*m[mh]*|[aeiou]+[hm]+[amu]*|h+[au]+[hm]*"  # mm, hmm, mhm, uh, um, ah, oh, aha, huh
ACKNOWLEDGEMENT = re.compile(
    rf"(?>(?:{HUM}|ok|okay|k|yes|yeah|yep|yup|right|all right|alright|sure|i see|got it|i know|go on|good|great|nice"
    r"|cool|fine|wow|true|exactly|of course|makes sense|sounds good|interesting"
    r"|ja|genau|gut|oui|ouais|d'accord|sí|si|sì|vale|claro|certo|sim|да|ага|嗯|对|好|的|はい|うん|ええ|네) )+"
)
STOP_WORD = re.compile(
    r"\b(?:stop|wait|no|nope|hold|hang on|excuse|sorry|pardon|actually|hello|hey|enough|quiet|cancel"
    r"|stopp|halt|nein|warte|non|arrête|attends|espera|basta|aspetta|não|нет|стоп|停|等)\b"
)
WHOLE_PHRASE = re.compile(r"(?:yes|no|stop|hello|hi|hey|thanks|thank you|bye|goodbye|good \w+ing|good night)\b")
# As a recogniser's prompt, this makes it far surer of a single word.
OVERLAP_PROMPT = "Mm-hmm. Okay. Stop. Uh-huh. Wait. Yeah. No. Got it. I see. Right."
MIN_LOGPROB = -0.95  # words that are less sure than this may be the recogniser's guess at a hum or a cough
CONFIDENT_LOGPROB = -0.45
MIN_WORDS_MS = 416  # an acknowledgement that is cut off sooner is often taken for other words
CERTAIN_SPEECH_MS = 900  # no hum or cough is this long
FRAGMENT_WORDS = 3
DECISIVE_SCORE = 1.1  # past this, the turn model would hardly ever change the outcome


def _words(text: str) -> list[str]:
    spaced = UNSPACED_SCRIPT.sub(r" \g<0> ", text.lower().replace("’", "'"))
    return re.findall(r"\w+(?:'\w+)*", spaced)


def _is_acknowledgement(words: Sequence[str]) -> bool:
    return bool(ACKNOWLEDGEMENT.fullmatch(" ".join(words) + " "))


def has_stop_word(text: str) -> bool:
    return bool(STOP_WORD.search(" ".join(_words(text))))


def classify_overlap(
    text: str, logprobs: Sequence[float], speech_ms: float, has_ended: bool, was_acknowledgement: bool
) -> Overlap:
    """Classify a sound over a reply. Until the sound `has_ended`, only the verdict "interruption" is final.

    `was_acknowledgement` says that the last check, of less of the sound, took it for an acknowledgement.
    """
    words = _words(text)
    logprob = fmean(logprobs or [0])
    if not words:
        return "noise"
    if _is_acknowledgement(words):
        return "acknowledgement" if logprob > MIN_LOGPROB else "noise"
    if speech_ms >= CERTAIN_SPEECH_MS or (logprob > MIN_LOGPROB and has_stop_word(text)):
        return "interruption"
    num_other_words = sum(not _is_acknowledgement([word]) for word in words)
    if num_other_words == 1:
        interrupts = has_ended and logprob > CONFIDENT_LOGPROB
    else:
        min_logprob = CONFIDENT_LOGPROB if was_acknowledgement else MIN_LOGPROB
        interrupts = (has_ended or speech_ms >= MIN_WORDS_MS) and logprob > min_logprob
    if interrupts:
        return "interruption"
    return "acknowledgement" if was_acknowledgement else "noise"


def audio_score(finished_prob: float) -> float:
    """The turn model's term in a turn's score. The turn seems finished if this and `words_score` reach zero."""
    prob = min(max(finished_prob, 0.01), 0.99)
    return 0.3 * math.log(prob / (1 - prob))


def words_score(text: str, last_logprob: float, is_answer: bool) -> float:
    """The weights are rounded from a fit to the sets of benchmarks/speech/live.py.

    `last_logprob` is that of the transcript's last token, which tells how sure the recogniser was of its full stop.
    `is_answer` says that the caller was asked a question.
    """
    text = text.strip()
    words = _words(text)
    if not words:
        return 0
    score = -2.5 if DANGLING_WORD.fullmatch(words[-1]) else 0.0
    if text.endswith(("...", "…", ",")):
        score -= 1.5
    elif SENTENCE_END.search(text):
        score += 0.8 + 1.8 * last_logprob + (0.6 if text.endswith("?") else 0)
    elif not text.islower():  # some recognisers write neither capitals nor full stops
        score -= 0.6
    if len(words) <= FRAGMENT_WORDS:
        is_complete = is_answer or _is_acknowledgement(words) or WHOLE_PHRASE.match(" ".join(words))
        score += 1 if is_complete else -1
    return score
