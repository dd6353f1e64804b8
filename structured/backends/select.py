"""The one place where a grammar backend is chosen."""

import importlib
from collections.abc import Sequence
from typing import Literal

from surefoot.structured.backends.interface import Backend, Ebnf, GrammarSource, Lark, Rules, StructuralTag
from surefoot.structured.constraint import BackendName

_CLASS_NAMES = {"guidance": "GuidanceBackend", "xgrammar": "XGrammarBackend", "outlines": "OutlinesBackend"}

# llguidance compiles by far the fastest, and its masks cost the same as the others'. But its lexer is greedy, so it is
# exact on a recursive GBNF grammar only with a lexeme for each character, which is slow. outlines-core is never the
# cheapest over a whole reply, so it runs only when asked for.
_BEST_FIRST: dict[type, tuple[BackendName, ...]] = {
    Rules: ("guidance", "xgrammar"),
    Ebnf: ("xgrammar",),
    Lark: ("guidance",),
    StructuralTag: ("xgrammar",),
}


def backends_to_try(source: GrammarSource, requested: BackendName | Literal["auto"]) -> tuple[BackendName, ...]:
    if requested != "auto":
        return (requested,)
    is_regular = isinstance(source, Ebnf) and source.regex is not None
    return _BEST_FIRST[Rules if is_regular else type(source)]


def make_backend(name: BackendName, token_bytes: Sequence[bytes]) -> Backend:
    """Imports the backend's library, and binds it to a vocabulary."""
    module = importlib.import_module(f"{__package__}.{name}")
    backend: Backend = getattr(module, _CLASS_NAMES[name])(token_bytes)
    return backend
