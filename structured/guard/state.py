"""The parser's state. It is immutable, so sequences and drafts share it, and it is the key of the guard's caches."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, NamedTuple, cast

from surefoot.structured.guard.containers import ArrayState, ContainerState, ObjectState
from surefoot.structured.regex.regex import Regex


class ParserPhase(IntEnum):
    AFTER_OPENING_BRACKET = auto()
    BEFORE_KEY = auto()
    BEFORE_COLON = auto()
    BEFORE_VALUE = auto()
    AFTER_VALUE = auto()
    IN_UNQUOTED = auto()  # a number, true, false or null
    IN_KEY = auto()
    IN_STRING = auto()


_IN_QUOTES = frozenset([ParserPhase.IN_KEY, ParserPhase.IN_STRING])


class Traits(NamedTuple):
    """What an open container asks of the guard. All but the last two also hold if an enclosing container has them."""

    is_guarded: bool = False  # it may be one of the graph's `guarded_nodes`; if not, the grammar's mask is exact
    is_ambiguous: bool = False  # it has several readings, and the grammar may follow one that the guard has dropped
    needs_search: bool = False  # the parser may take a step after which the container cannot be closed
    keeps_text: bool = False  # its items must be unique
    has_multiples: bool = False  # one of its own values may be a number with `multipleOf`
    has_quotes: bool = False  # one of its own values may be a quote


@dataclass(eq=False, slots=True)
class StackLevel:
    """One open bracket, as a link of an immutable stack. The bottom level is an array of one item with no brackets."""

    parent: "StackLevel | None"
    containers: tuple[ContainerState, ...]  # one for each way to read the text so far; all arrays or all objects
    traits: Traits
    may_recur: bool = True  # false if this or an enclosing level holds items or many keys, which keeps it out of caches
    must_differ: bool = False  # whether this or an enclosing array of unique items has a finished item
    item_start: int = 0  # where the latest item starts in `ParserState.text`
    reserve: tuple[float, float] | None = None  # a memo of `Reserve`: its bounds for closing the stack, and in all

    @property
    def is_array(self) -> bool:
        return isinstance(self.containers[0], ArrayState)

    @property
    def arrays(self) -> tuple[ArrayState, ...]:
        return cast("tuple[ArrayState, ...]", self.containers) if self.is_array else ()

    @property
    def objects(self) -> tuple[ObjectState, ...]:
        return () if self.is_array else cast("tuple[ObjectState, ...]", self.containers)


class ParserState(NamedTuple):
    """Where the parser stands after some text. A lexeme here is a key or a scalar."""

    level: StackLevel  # the top of the stack
    phase: ParserPhase
    candidates: tuple[tuple[Any, Regex], ...] = ()
    """Inside a lexeme, each thing that it may turn out to be, with the regex for the rest of it. For a scalar that is
    (node, `Multiples` or None), and for a key (`ObjectState`, `AdditionalKeys`). Named keys are looked up by text."""
    text: str = ""
    """The text that may be needed later, without whitespace: that of the outermost array of unique items, or else of
    the current key or number."""
    lexeme_start: int = 0  # in `text`
    after_backslash: bool = False  # whether the next character is escaped
    partial_char: bytes = b""  # the UTF-8 of an unfinished character

    @property
    def in_quotes(self) -> bool:
        return self.phase in _IN_QUOTES

    @property
    def lexeme(self) -> str:
        return self.text[self.lexeme_start :]
