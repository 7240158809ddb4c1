"""Greedy decoding that looks for a keyword wherever a word starts.

A path costs what its steps lose against the likeliest token of each. A keyword is taken only if all of it is found
within its bonus, so a word that merely begins like one is left as it is.
"""

import heapq
from itertools import count

from voxmesh.models.parakeet.keywords import KeywordTrie
from voxmesh.models.parakeet.lattice import Emission, Hypothesis, Lattice, Step
from voxmesh.runtime.time_slicing import Sliceable

BONUS_PER_LETTER = 1.5  # in nats
FREE_LETTERS = 2  # these earn no bonus, since a short keyword is close to many words
MAX_DEBT = 8.0  # a path is dropped once it costs this much more than its letters have earned
MAX_EXPANSIONS = 100  # for each word


def decode(lattice: Lattice, keywords: KeywordTrie) -> Sliceable[list[Emission]]:
    hypothesis = lattice.start
    while hypothesis.frame < lattice.num_frames:
        yield
        step = lattice.step(hypothesis)
        token = int(step.logprobs.argmax())
        greedy = lattice.extend(hypothesis, step, token)
        starts_word = token in keywords.vocabulary.word_starts and len(greedy.emissions) > len(hypothesis.emissions)
        found = (
            (yield from _find_keyword(lattice, keywords, hypothesis)) if keywords.spellings and starts_word else None
        )
        hypothesis = found or greedy
    return list(hypothesis.emissions)


def _find_keyword(lattice: Lattice, keywords: KeywordTrie, start: Hypothesis) -> Sliceable[Hypothesis | None]:
    """Best-first search for the keyword that begins at this step and has the most of its bonus left."""
    vocabulary = keywords.vocabulary
    first = len(start.emissions)
    order = count()
    queue = [(0.0, next(order), "", start)]  # the cost less the bonus, a tie-break, the letters so far, the path
    visited: set[tuple[str, int, int | None]] = set()
    best = None
    best_debt = -FREE_LETTERS * BONUS_PER_LETTER + 1e-6
    while queue and len(visited) < MAX_EXPANSIONS:
        debt, _, prefix, path = heapq.heappop(queue)
        place = (prefix, path.frame, path.emissions[-1].token if path is not start else None)
        if place in visited:
            continue
        visited.add(place)
        yield
        step = lattice.step(path) if path.frame < lattice.num_frames else None
        if prefix in keywords.spellings and _is_word_over(lattice, keywords, path, step) and debt < best_debt:
            best_debt = debt
            best = path._replace(emissions=(*start.emissions, *keywords.respell(prefix, path.emissions[first:])))
        if step is None:
            continue
        costs = step.logprobs.max() - step.logprobs
        allowed = keywords.next_tokens(prefix)
        tokens = allowed[costs[allowed] <= MAX_DEBT - debt].tolist()
        # A blank, or under CTC the last token again, moves on without adding letters.
        waits = [] if path is start else [lattice.blank, path.emissions[-1].token]
        for token in dict.fromkeys(tokens + waits):
            if debt + costs[token] > MAX_DEBT or (path is start and token not in vocabulary.word_starts):
                continue
            child = lattice.extend(path, step, token)
            is_emitted = len(child.emissions) > len(path.emissions)
            if token in (tokens if is_emitted else waits):
                letters = vocabulary.letters[token] if is_emitted else ""
                child_debt = debt + float(costs[token]) - BONUS_PER_LETTER * len(letters)
                heapq.heappush(queue, (child_debt, next(order), prefix + letters, child))
    return best


def _is_word_over(lattice: Lattice, keywords: KeywordTrie, path: Hypothesis, step: Step | None) -> bool:
    if step is None:
        return True
    token = int(step.logprobs.argmax())
    is_new = token not in (lattice.blank, path.emissions[-1].token)
    return is_new and keywords.vocabulary.ends_word(token)
