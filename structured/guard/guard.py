"""Takes from a grammar's mask the tokens after which the reply could not be finished, or not within its budget."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.structured.guard.completion import Closer
from surefoot.structured.guard.parser import Cursor
from surefoot.structured.guard.tokens import Labels
from surefoot.structured.json_schema.shapes import Shapes
from surefoot.structured.regex.json_text import without_max_length
from surefoot.structured.tokens.bitmask import Mask, packed, unpacked
from surefoot.structured.tokens.minimal_tokenizer import MinimalTokenizer
from surefoot.structured.tokens.vocabulary import Vocabulary

_FEW_TOKENS = 48


class Progress(NamedTuple):
    cursor: Cursor
    plan: bytes
    """One way to finish that is known to work. A token that follows it is always allowed, so there is no dead end."""


class Budget(NamedTuple):
    minimal_tokenizer: MinimalTokenizer
    tokens: int  # left after the one being chosen

    def covers(self, text: bytes) -> bool:
        return self.minimal_tokenizer.fits(text, self.tokens)


class Guard:
    """For one schema and vocabulary. It keeps no reply's state, so replies share what it has worked out."""

    def __init__(self, shapes: Shapes, vocabulary: Vocabulary) -> None:
        self._closer = Closer(shapes)
        self._spellings = vocabulary.spellings
        self._classes = vocabulary.classes
        self._fillers = "".join(sample for samples in shapes.samples if len(samples) > 1 for sample in samples)
        self._after = functools.lru_cache(2048)(self._fed)
        self.start = Progress(self._closer.reader.start(), shapes.samples[0][0].encode())

    def _fed(self, cursor: Cursor, data: bytes) -> tuple[Cursor | None, bytes | None]:
        moved = self._closer.reader.feed(cursor, data)
        return moved, moved and self._closer.closing(moved)

    def _plans(self, progress: Progress, data: bytes) -> list[bytes]:
        _, fresh = self._after(progress.cursor, data)
        plans = [] if fresh is None else [fresh]
        return [*plans, progress.plan[len(data) :]] if progress.plan.startswith(data) else plans

    def advance(self, progress: Progress, data: bytes, budget: Budget | None) -> Progress | None:
        cursor, plans = self._after(progress.cursor, data)[0], self._plans(progress, data)
        if cursor is None or not plans:
            return None
        return Progress(cursor, next((plan for plan in plans if budget is None or budget.covers(plan)), plans[0]))

    def refine(self, progress: Progress, mask: Mask, budget: Budget | None) -> tuple[Mask, Mask]:
        """The tokens that keep the reply valid, and those of them that keep it within the budget."""
        cursor, size = progress.cursor, len(self._spellings)
        doubtful = mask
        if budget is None and not cursor.level.is_watched:
            doubtful = mask & self._classes.entering[cursor.in_quotes]
            if not doubtful.any():
                return mask, mask
        flags = unpacked(doubtful, size)
        tokens = self._classes.longest_first[flags[self._classes.longest_first]]
        labels = self._labels(progress, tokens) if len(tokens) > _FEW_TOKENS else np.arange(len(tokens), dtype=np.int32)

        # The longest token stands for its class, being the least likely to spell something that has come before.
        standing = np.full(labels.max(initial=0) + 1, -1)
        standing[labels[::-1]] = tokens[::-1]
        verdicts = np.zeros(len(standing), np.int8)  # 0 invalid, 1 valid, 2 also within the budget
        for label in np.flatnonzero(standing >= 0).tolist():
            token = standing.item(label)
            if plans := self._plans(progress, self._spellings[token]):
                verdicts[label] = 1 + (budget is None or self._affords(progress, token, plans, budget))
        verdicts = verdicts[labels]

        def with_verdict(least: int) -> Mask:
            removed = np.zeros(size, np.bool_)
            removed[tokens[verdicts < least]] = True
            return mask & ~packed(removed)

        valid = mask if verdicts.all() else with_verdict(1)
        return valid, with_verdict(2) if (verdicts == 1).any() else valid

    def _affords(self, progress: Progress, token: int, plans: list[bytes], budget: Budget) -> bool:
        """Tokens that end in mid-character share a class, though some take more tokens than others to finish. So the
        class is allowed a token for each byte that it lacks."""
        if not progress.plan.startswith(self._spellings[token]):
            budget = budget._replace(tokens=budget.tokens - self._classes.owed.item(token))
        return any(map(budget.covers, plans))

    def _labels(self, progress: Progress, tokens: NDArray[np.intp]) -> Labels:
        cursor, classes = progress.cursor, self._classes
        if cursor.pending:
            return np.arange(len(tokens), dtype=np.int32)
        if not cursor.in_quotes:
            return classes.outside_quotes[tokens]
        # A limit on length would make each position a new state, and each length of token a class. It can be left out
        # where no token reaches it, or the grammar's mask has already applied it.
        reach = classes.longest_head if cursor.level.is_watched or len(cursor.reading) > 1 else 0
        labels = classes.inside_quotes(tuple(without_max_length(regex, reach) for _, regex in cursor.reading)).copy()
        apart = list(self._lookalikes(progress))
        labels[apart] = labels.max() + 1 + np.arange(len(apart))
        return labels[tokens]

    def _lookalikes(self, progress: Progress) -> set[int]:
        """Tokens whose very letters matter: those that follow the plan, and those that keep this string the same as
        one that it may have to differ from."""
        cursor, plan = progress.cursor, progress.plan.decode()
        continuations = {plan}
        if so_far := cursor.text[cursor.mark :]:
            known, at = cursor.text[: cursor.mark] + plan + self._fillers, -1
            while (at := known.find(so_far, at + 1)) >= 0:
                continuations.add(known[at + len(so_far) : at + len(so_far) + self._classes.longest_head])
        heads = {text.partition('"')[0][: self._classes.longest_head] for text in continuations}
        by_head = self._classes.by_head
        tokens = {token for head in heads for end in range(len(head) + 1) for token in by_head.get(head[:end], ())}
        return tokens if all(map(str.isascii, heads)) else tokens.union(np.flatnonzero(self._classes.owed).tolist())
