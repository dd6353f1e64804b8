"""Keeps the control tokens in a request's text, such as `<|im_end|>`, from becoming real ones.

Only the chat template may start or end a turn. So before the template runs, `escape` breaks up each control token in
the request's strings with a mark. Any control token in the rendered text is then the template's own, and `encode`
tokenizes the rest as the ordinary text that it was.
"""

import contextlib
import secrets
import weakref
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import regex
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

# Both are random, so that no request holds them, and digits, which pass unchanged through a template's filters.
_MARK = f"{secrets.randbits(64):020}"
_ALIAS_PREFIX = f"{secrets.randbits(64):020}"

_TAG = regex.compile(r"<\S+>|\[\S+\]")
_BARS = ("|", "\N{FULLWIDTH VERTICAL LINE}")
_REASONING_WORDS = regex.compile("think|thought|reasoning|channel", regex.IGNORECASE)
_AUTHOR_ROLES = ("assistant", "system", "developer")
_AUTHORED_FIELDS = ("content", "reasoning_content", "reasoning", "thinking")
_PROBE_ROLES = ("system", "user", "assistant", "user")


def unescape(text: str) -> str:
    return text.replace(_MARK, "")


class _Escaper:
    """Breaks up the given tokens wherever they occur in plain data."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.pattern = regex.compile(_trie_pattern(sorted(tokens)) if tokens else "(?!)")
        self._tag_starts = {token[:end] for token in tokens if _TAG.fullmatch(token) for end in range(1, len(token))}
        self._longest = max(map(len, tokens), default=0)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value

    def _escape_text(self, text: str) -> str:
        cuts = [match.start() + 1 for match in self.pattern.finditer(text, overlapped=True)]
        # A template may supply the rest of a token, as when it writes a schema's key between angle brackets.
        stripped = text.rstrip()
        if any(stripped[-length:] in self._tag_starts for length in range(1, min(len(stripped), self._longest) + 1)):
            cuts.append(len(stripped))
        if text.startswith(_BARS):
            cuts.insert(0, 0)
        if not cuts:
            return text
        return _MARK.join(text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))


class ControlTokens:
    """One tokenizer's control tokens: its special tokens, and the other added tokens that structure a chat."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.chat_template = tokenizer.chat_template
        self._added_tokens: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        self._backend: Tokenizer | None = getattr(tokenizer, "backend_tokenizer", None)
        self._unknown_id = tokenizer.unk_token_id
        template = str(self.chat_template)
        self._texts = {id_: token.content for id_, token in self._added_tokens.items() if _is_control(token, template)}
        self.escape = _Escaper(set(self._texts.values()))
        """Returns a copy of a string, or of lists and mappings of them, in which no control token is left."""
        self._escape_turn_tokens = _Escaper(self._turn_tokens(tokenizer))

    def escape_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Escapes every field. The model's and the developer's own words keep their reasoning and tool-call tags."""
        authored = _AUTHORED_FIELDS if message["role"] in _AUTHOR_ROLES else ()
        return {
            name: self._escape_turn_tokens(value) if name in authored else self.escape(value)
            for name, value in message.items()
        }

    def has_escaped_tokens(self, rendered: str) -> bool:
        """Whether the tokenizer would find more control tokens in the text without its marks."""
        find_all = self.escape.pattern.findall
        return _MARK in rendered and find_all(rendered) != find_all(unescape(rendered))

    def encode(self, tokenizer: PreTrainedTokenizerBase, rendered: str) -> list[int]:
        """Tokenizes a rendered chat, with the escaped control tokens as ordinary text."""
        if self._backend is None:  # a tokenizer in Python cannot be rebuilt, so it gets the text between the marks
            pieces = rendered.split(_MARK)
            return [id_ for piece in pieces for id_ in tokenizer.encode(piece, add_special_tokens=False, verbose=False)]
        aliased, real_ids = self._aliased_tokenizer
        text = unescape(self.escape.pattern.sub(lambda match: _ALIAS_PREFIX + match[0], rendered))
        token_ids = []
        [encoding] = aliased.encode_batch([text], add_special_tokens=False)  # unlike `encode`, it releases the GIL
        for id_ in encoding.ids:
            if id_ in real_ids:
                token_ids.append(real_ids[id_])
            elif id_ in self._texts and id_ != self._unknown_id:  # a Unigram model has control tokens among its pieces
                token_ids += [piece.id for char in self._texts[id_] for piece in aliased.model.tokenize(char)]
            else:
                token_ids.append(id_)
        return token_ids

    @cached_property
    def _aliased_tokenizer(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """A tokenizer that knows each control token only by an alias, and the real id of each of its added tokens.

        It shares the real tokenizer's model, so it is cheap to make, and it treats all other text alike.
        """
        assert self._backend is not None
        aliased = Tokenizer(self._backend.model)
        aliased.normalizer = self._backend.normalizer
        aliased.pre_tokenizer = self._backend.pre_tokenizer
        aliases = {
            id_: AddedToken(
                _ALIAS_PREFIX + token.content if id_ in self._texts else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for id_, token in self._added_tokens.items()
        }
        aliased.add_tokens(list(aliases.values()))
        return aliased, {aliased.token_to_id(alias.content): id_ for id_, alias in aliases.items()}

    def _turn_tokens(self, tokenizer: PreTrainedTokenizerBase) -> set[str]:
        """The control tokens that start or end a turn or a text: those that the template writes for a plain chat.

        A model can be led to repeat them as text, so they are not trusted in its earlier replies either.
        """
        tokens = set(self._texts.values())
        for roles in (_PROBE_ROLES, _PROBE_ROLES[1:]):  # some templates have no system role
            with contextlib.suppress(Exception):  # a template is a program, and may fail in any way
                chat = [{"role": role, "content": "A probe"} for role in roles]
                rendered = str(tokenizer.apply_chat_template(chat, tokenize=False))
                text_ends = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
                tokens &= {*self.escape.pattern.findall(rendered), *text_ends}
                break
        return {token for token in tokens if not _REASONING_WORDS.search(token)}


_BY_TOKENIZER: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, ControlTokens] = weakref.WeakKeyDictionary()


def control_tokens_of(tokenizer: PreTrainedTokenizerBase) -> ControlTokens:
    """The tokenizer's control tokens. They are kept for as long as it lives and has the same chat template."""
    known = _BY_TOKENIZER.get(tokenizer)
    if known is None or known.chat_template != tokenizer.chat_template:
        known = _BY_TOKENIZER[tokenizer] = ControlTokens(tokenizer)
    return known


def _is_control(token: AddedToken, template: str) -> bool:
    """Many control tokens are not marked special, and some added tokens are plain text: spaces, or HTML's tags."""
    text = token.content
    if token.special:
        return len(text.strip()) > 1  # a single character has no other spelling
    if not _TAG.fullmatch(text):
        return False
    return text in template or any(word in text for word in (*_BARS, "tool_", "think"))


def _trie_pattern(texts: list[str]) -> str:
    """A pattern for the longest of these sorted texts. Its cost at a position does not grow with their number."""
    branches = [
        regex.escape(first) + _trie_pattern([text[1:] for text in group])
        for first, group in groupby(filter(None, texts), key=lambda text: text[0])
    ]
    if "" in texts:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
