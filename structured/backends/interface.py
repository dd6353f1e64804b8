"""The interface of a grammar backend: the sources that it compiles, and the recognizers that it provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from surefoot.structured.regex.regex import EPSILON, Regex, rule_ref
from surefoot.structured.tokens.bitmask import Mask

ROOT = "start"
EBNF_ROOT = "root"


class Rules(NamedTuple):
    """A context-free grammar that starts at `ROOT`. A rule's body is made of the names of rules and terminals."""

    rules: dict[str, Regex]
    terminals: dict[str, Regex]
    has_patterns: bool = True  # whether a user's regular expressions are among the terminals


class TokenChoice(NamedTuple):
    """One whole token: one of `tokens`, which are ids or texts, or if `is_negated` any other."""

    tokens: tuple[int | str, ...]
    is_negated: bool


class Macro(NamedTuple):
    """A call of one of xgrammar's macros, as pieces of its notation and references to rules."""

    pieces: tuple[str | Regex, ...]


class Ebnf(NamedTuple):
    """The rules of a GBNF grammar, which starts at `EBNF_ROOT`.

    Unlike `Rules` it has no terminals, so no lexer may decide where one part of the text ends. A body is made of
    characters, and of the names of rules and leaves. The names may be any text.
    """

    rules: dict[str, Regex]
    leaves: dict[str, TokenChoice | Macro]
    attributes: dict[str, str]  # xgrammar's, such as `[lazy]`, by the rule's name
    regex: Regex | None  # the whole grammar, if it is regular

    @property
    def tokens(self) -> tuple[TokenChoice, ...]:
        return tuple(leaf for leaf in self.leaves.values() if isinstance(leaf, TokenChoice))


class Lark(NamedTuple):
    """A user's grammar in Lark notation, with `Rules` in place of each schema."""

    pieces: list[str | Rules]


class StructuralTag(NamedTuple):
    """xgrammar's structural tag format, with `Rules` for each schema and pattern, and `Ebnf` or `Lark` grammars."""

    format: Any


GrammarSource = Rules | Ebnf | Lark | StructuralTag


def one_terminal(regex: Regex) -> Rules:
    """The grammar that admits what the regex matches."""
    if regex is EPSILON:
        return Rules({ROOT: EPSILON}, {})
    return Rules({ROOT: rule_ref("TEXT")}, {"TEXT": regex})


class DeclinedError(Exception):
    """A backend cannot enforce a grammar, for the reason given."""

    def __init__(self, reason: object, terminal: Regex | None = None) -> None:
        super().__init__(reason)
        self.terminal = terminal  # the terminal at fault, if known


class Recognizer(Protocol):
    """A library's parser state for one sequence. Any method raises if the library gives up."""

    def compute_mask(self) -> Mask:
        """A new mask of the tokens that may come next. The bit at `vocab_size` says whether the text is complete."""

    def consume_token(self, token: int) -> bool:
        """Moves past the token if the grammar allows it, and returns whether it did."""

    def rollback(self, num_tokens: int) -> None: ...


class MaskJob(NamedTuple):
    """Asks for the mask at a recognizer's position, and the mask after each of the draft tokens."""

    recognizer: "BatchRecognizer"
    draft_tokens: list[int]


class BatchRecognizer(ABC):
    """A recognizer whose library also works on whole drafts and whole batches. Neither method moves it, or raises."""

    @property
    @abstractmethod
    def can_batch(self) -> bool:
        """False while its masks are too slow for a step, and so for `compute_masks`."""

    @abstractmethod
    def count_allowed(self, tokens: list[int]) -> int:
        """How many of the tokens may come next, one after another."""

    @staticmethod
    @abstractmethod
    def compute_masks(jobs: Sequence[MaskJob], num_threads: int) -> list[Mask]:
        """Computes all the jobs' masks in one parallel call. Returns [masks, words] for each job.

        A job's masks stop short of any position where the text may end or the library has trouble. Those after a
        forbidden draft token may be anything.
        """


class Backend(Protocol):
    """A grammar library, bound to one vocabulary."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        """Takes the bytes of each token. An empty token is never allowed."""

    def compile(self, source: GrammarSource) -> Any:
        """Does all the work that may take long or crash, or raises `DeclinedError`.

        This runs in a worker process, so the result must pickle.
        """

    def load(self, compiled: Any) -> Callable[[], Recognizer]:
        """Turns the result of `compile` into a factory of recognizers, in the engine's process."""
