"""What the engine needs for a grammar that asks for whole tokens, and not just for their text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from surefoot.errors import GrammarError
from surefoot.structured.backends.interface import Recognizer
from surefoot.structured.tokens.bitmask import Mask, allows, set_bit

_MAX_BACKTRACKS = 200_000


class StopTokenRecognizer:
    """A `Recognizer` for a grammar that ends with a stop token, as `root ::= answer <|im_end|>` does.

    The engine allows a stop token only where the text is complete. So it counts as complete just before that token.
    """

    def __init__(self, recognizer: Recognizer, stop_ids: Iterable[int], vocab_size: int) -> None:
        self._recognizer = recognizer
        self._stop_ids = list(stop_ids)
        self._vocab_size = vocab_size

    def compute_mask(self) -> Mask:
        mask = self._recognizer.compute_mask()
        if any(allows(mask, token) and self._is_completed_by(token) for token in self._stop_ids):
            set_bit(mask, self._vocab_size, True)
        return mask

    def consume_token(self, token: int) -> bool:
        return self._recognizer.consume_token(token)

    def rollback(self, num_tokens: int) -> None:
        self._recognizer.rollback(num_tokens)

    def _is_completed_by(self, token: int) -> bool:
        if not self._recognizer.consume_token(token):
            return False
        is_complete = allows(self._recognizer.compute_mask(), self._vocab_size)
        self._recognizer.rollback(1)
        return is_complete


def admits_some_tokens(recognizer: Recognizer, text: bytes, token_bytes: Sequence[bytes]) -> bool:
    """Whether the recognizer accepts any tokenization of the text. It searches depth first, longest token first."""
    ids_of = defaultdict(list)
    for token, raw in enumerate(token_bytes):
        ids_of[raw].append(token)
    max_length = max(map(len, ids_of))

    def tokens_at(start: int) -> Iterator[int]:
        for end in range(min(len(text), start + max_length), start, -1):
            yield from ids_of.get(text[start:end], ())

    path = [(0, tokens_at(0))]  # after each token: the position in the text, and the tokens not yet tried there
    num_backtracks = 0
    while num_backtracks < _MAX_BACKTRACKS:
        position, untried = path[-1]
        if position == len(text) and allows(recognizer.compute_mask(), len(token_bytes)):
            return True
        consumed = next((token for token in untried if recognizer.consume_token(token)), None)
        if consumed is not None:
            end = position + len(token_bytes[consumed])
            path.append((end, tokens_at(end)))
        elif len(path) == 1:
            return False
        else:
            path.pop()
            recognizer.rollback(1)
            num_backtracks += 1
    raise GrammarError("the text has too many tokenizations to try against the grammar's tokens; check a shorter one")
