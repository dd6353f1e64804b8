"""Follows the `Role` of one sequence's next token, for a request whose penalties exempt JSON structure."""

from collections import deque

from surefoot.structured.matching.grammar_matcher import MAX_HISTORY
from surefoot.structured.matching.roles import JsonScanner, Role
from surefoot.structured.tools.reader import CallReader


class RoleTracker:
    """A scanner's position after each token, so that it can be rolled back with the matcher."""

    def __init__(self, start: JsonScanner | CallReader) -> None:
        self._scanners = deque([start], maxlen=MAX_HISTORY)

    @property
    def role(self) -> Role:
        return self._scanners[-1].role

    def consume(self, answer: bytes) -> None:
        """Moves past one token that the grammar has allowed. `answer` is the part of it that is not reasoning."""
        self._scanners.append(self._scanners[-1].after(answer))

    def rollback(self, num_tokens: int) -> None:
        for _ in range(num_tokens):
            self._scanners.pop()
