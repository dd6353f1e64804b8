"""What a back end is given, and what it provides."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from surefoot.structured.regex.regex import Regex
from surefoot.structured.tokens.bitmask import Mask

ROOT = "start"


class Rules(NamedTuple):
    """A context-free grammar from `ROOT`. A rule's body is made of the names of rules and terminals."""

    rules: dict[str, Regex]
    terminals: dict[str, Regex]
    has_patterns: bool = True  # whether a user's regular expressions are among the terminals


class Ebnf(NamedTuple):
    text: str


class Lark(NamedTuple):
    text: str


class Tags(NamedTuple):
    """xgrammar's structural tag format, with `Rules` in place of each schema and pattern."""

    format: Any


Source = Rules | Ebnf | Lark | Tags


class DeclinedError(Exception):
    """This back end cannot enforce the grammar, for the reason given."""

    def __init__(self, reason: object, terminal: Regex | None = None) -> None:
        super().__init__(reason)
        self.terminal = terminal  # the one at fault, if that is known


class Recognizer(Protocol):
    """One reply's place in a grammar. It raises if the library gives up."""

    def mask(self) -> Mask:
        """A new one, with a bit past the vocabulary's last that says whether the text is complete."""

    def consume_token(self, token: int) -> bool:
        """Moves past the token if the grammar allows it."""

    def rollback(self, count: int) -> None: ...


class Backend(Protocol):
    def __init__(self, spellings: Sequence[bytes]) -> None:
        """A token without bytes is never allowed."""

    def compile(self, source: Source) -> Any:
        """All the work that may take long or crash. It runs in another process, so the result must pickle."""

    def load(self, compiled: Any) -> Callable[[], Recognizer]: ...
