"""A GGUF file's tokens: their text, their types, and those that end a reply."""

from gguf import TokenType

from surefoot.engine.models.gguf.metadata import Metadata

# A file has room for three stop ids, and converters often write only one. So these are also known by their text.
_STOP_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 writes it after a tool call, and the tool's result follows
    "<EOT>",
    "<\N{FULLWIDTH VERTICAL LINE}end\u2581of\u2581sentence\N{FULLWIDTH VERTICAL LINE}>",
)
_STOP_TOKENS_IF_CONTROL = ("</s>", "<eos>")  # some vocabularies have these as ordinary text
_HARMONY_STOP_TOKENS = ("<|return|>", "<|call|>")  # gpt-oss's, whose <|end|> ends only one message of a reply
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_MAX_TOKEN_LENGTH = 4096  # in characters; finding a token's merges takes time in its square


class GGUFVocab:
    """Leaves out the unused tokens at the end, which only pad the list to the embedding's size."""

    def __init__(self, metadata: Metadata) -> None:
        self._settings = settings = metadata.section("tokenizer.ggml")
        tokens = settings.array("tokens", str, [])
        types = settings.array("token_type", int, [int(TokenType.NORMAL)] * len(tokens))
        if len(types) < len(tokens):
            raise settings.bad_value_error("token_type")
        size = len(tokens)
        while size and types[size - 1] == TokenType.UNUSED:
            size -= 1
        self.tokens = tokens[:size]
        self.types = types[:size]
        for token, text in enumerate(self.tokens):
            if not text:
                self.tokens[token] = f"[EMPTY_{token}]"
                self.types[token] = TokenType.UNUSED
        self.ids = {text: token for token, text in enumerate(self.tokens)}
        if len(self.ids) < size or max(map(len, self.tokens), default=0) > _MAX_TOKEN_LENGTH:
            raise settings.damaged_error("one of its tokens is listed twice, or is far too long")

        self.stop_ids = self._stop_ids()
        for control in (*self.stop_ids, self.special_id("bos")):
            if control is not None:
                self.types[control] = TokenType.CONTROL

    def special_id(self, role: str) -> int | None:
        """The id of the token for a role such as "bos", if there is one."""
        is_sentencepiece = self._settings.get("model", str, "none") == "llama"
        default = _SENTENCEPIECE_IDS.get(role, -1) if is_sentencepiece else -1
        token = self._settings.get(f"{role}_token_id", int, default)
        return token if 0 <= token < len(self.tokens) else None

    def _stop_ids(self) -> frozenset[int]:
        stated = [self.special_id(role) for role in ("eos", "eot", "eom")]
        known = [self.ids.get(text) for text in _STOP_TOKENS]
        ambiguous = [self.ids[text] for text in _STOP_TOKENS_IF_CONTROL if text in self.ids]
        controls = [token for token in ambiguous if self.types[token] == TokenType.CONTROL]
        stop_ids = frozenset(token for token in (*stated, *known, *controls) if token is not None)
        if all(text in self.ids for text in _HARMONY_STOP_TOKENS):
            return stop_ids - {self.ids.get("<|end|>")} | {self.ids[text] for text in _HARMONY_STOP_TOKENS}
        return stop_ids
