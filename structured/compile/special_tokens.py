"""The special tokens that a constraint may generate, and the variant of the vocabulary in which they are ordinary."""

import json
from collections.abc import Sequence

from surefoot.structured.constraint import CompileJob
from surefoot.structured.gbnf.parser import named_tokens
from surefoot.structured.tokens.vocabulary import Vocabulary

# A variant has its own copy of the backend's token tables, and of ours. That is about 175 bytes a token,
# and more with the guard's.
_VARIANT_BYTES_PER_TOKEN = 256


def special_token_text(job: CompileJob, token_bytes: Sequence[bytes]) -> str:
    """A text, JSON-escaped, that holds the special tokens which the constraint names."""
    if job.kind == "structural_tag":
        return job.text
    if job.kind != "ebnf":
        return ""
    named = named_tokens(job.text)
    texts = [token for token in named if isinstance(token, str)]
    ids = [token for token in named if isinstance(token, int) and token < len(token_bytes)]
    texts += [token_bytes[token].decode(errors="replace") for token in ids]
    return json.dumps(texts) if texts else ""


def vocabulary_for(job: CompileJob, vocabulary: Vocabulary) -> Vocabulary:
    text = special_token_text(job, vocabulary.token_bytes)
    return vocabulary.with_special_tokens_in(text) if text else vocabulary


def extra_bytes(vocabulary: Vocabulary, model_vocabulary: Vocabulary) -> int:
    """The memory that a cached grammar keeps alive through its vocabulary. Grammars that share one each count it."""
    return 0 if vocabulary is model_vocabulary else vocabulary.size * _VARIANT_BYTES_PER_TOKEN
