"""The text of one reply, as it is generated: its reasoning, if it has any, and its answer."""

from surefoot.engine.core.detokenizer import Detokenizer
from surefoot.structured.reasoning.reader import ReasoningReader, Split
from surefoot.structured.tokens.vocabulary import Vocabulary


class ReplyText:
    """Keeps a reply's reasoning and its answer apart. `reader` is given if the reply may start with reasoning.

    The caller pushes the answer's bytes itself, as a stop string in them ends the sequence.
    """

    def __init__(self, vocabulary: Vocabulary, answer: Detokenizer, reader: ReasoningReader | None = None) -> None:
        self.vocabulary = vocabulary
        self.answer = answer
        self.reasoning: Detokenizer | None = None  # once the reply has reasoned
        self.num_reasoning_tokens = 0
        self._reader = reader
        self.kept_start = "" if reader is None else reader.syntax.kept_start
        if reader is not None:
            self._take(Split(reader, b"", b""))

    def answer_in(self, token: int) -> bytes:
        """Moves past a token, and returns the answer's new bytes. Any reasoning in it is kept."""
        data = self.vocabulary.token_bytes[token]
        reader = self._reader
        if reader is None or reader.is_answering:
            return data
        split = reader.read(data)
        self.num_reasoning_tokens += reader.is_reasoning or split.reader.is_reasoning
        return self._take(split)

    def close(self) -> str:
        """Releases all that was held back, and returns the whole answer."""
        if self._reader is not None:
            self.answer.push(self._take(self._reader.finish()), may_stop=False)
        return self.answer.close()

    def _take(self, split: Split) -> bytes:
        self._reader = split.reader
        if self.reasoning is None and (split.reasoning or split.reader.is_reasoning):
            self.reasoning = Detokenizer([], keep_stop=False)
        if self.reasoning is not None and split.reasoning:
            self.reasoning.push(split.reasoning, may_stop=False)
        return split.answer
