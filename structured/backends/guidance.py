"""The llguidance backend.

It builds its automata lazily, so it compiles almost at once, and it has intersection and complement.
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import llguidance

from surefoot.structured.backends.guidance_parser import GuidanceParser, error_message
from surefoot.structured.backends.guidance_recognizer import GuidanceRecognizer
from surefoot.structured.backends.interface import (
    EBNF_ROOT,
    ROOT,
    DeclinedError,
    Ebnf,
    GrammarSource,
    Lark,
    Recognizer,
    Rules,
    StructuralTag,
    one_terminal,
)
from surefoot.structured.backends.notation import render, render_rust, rust_leaf
from surefoot.structured.regex.regex import EPSILON, Regex, concat, literal, rule_ref
from surefoot.structured.rule_analysis import map_parts

# Forcing would allow only one tokenization of a text that has many, and so change the distribution.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_SPECIAL_TOKEN_PREFIX = b"\xff"  # llguidance takes a token that starts with this byte for a special token
_SMALL_GRAMMAR_CHARS = 30_000
_DRY_RUN_BYTES = 3
_CACHED_TERMINALS = 4096
_LARK_OPERATORS = {"concat": " ", "intersection": " & "}
_limits = functools.partial(
    llguidance.LLParserLimits,
    max_items_in_row=50_000,
    initial_lexer_fuel=20_000_000,
    max_grammar_size=5_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
_TIGHT_LIMITS = _limits(step_lexer_fuel=200_000, step_max_items=50_000)  # the library's defaults, each about 20 ms
_DRY_RUN_LIMITS = _limits(step_lexer_fuel=2_000_000, step_max_items=1_000_000)
_ROOMY_LIMITS = _limits(step_lexer_fuel=20_000_000, step_max_items=1_000_000)  # its lexer starts cold, in mid-reply


class _TokenizerAdapter:
    """A vocabulary in the form that llguidance takes a tokenizer. It never has to encode, since nothing is forced."""

    bos_token_id = None

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.tokens = [b"" if raw.startswith(_SPECIAL_TOKEN_PREFIX) else raw for raw in token_bytes] + [b"<end>"]
        self.eos_token_id = len(token_bytes)
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []


class GuidanceBackend:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_TokenizerAdapter(token_bytes)))
        self._token_of_byte = {raw[0]: token for token, raw in enumerate(token_bytes) if len(raw) == 1}

    def compile(self, source: GrammarSource) -> str:
        """Returns the grammar as text, after a dry run that shows that `load` will be quick and safe.

        An `LLMatcher` cannot be pickled, so `load` has to build it again. A small grammar with no user's patterns
        needs no dry run.
        """
        if isinstance(source, StructuralTag):
            raise DeclinedError("it does not take structural tags")
        if isinstance(source, Ebnf):
            source = _character_rules(source) if source.regex is None else one_terminal(source.regex)
        if isinstance(source, Lark):
            pieces = (piece if isinstance(piece, str) else self._nested_grammar(piece) for piece in source.pieces)
            grammar = llguidance.LLMatcher.grammar_from_lark(f"{''.join(pieces)}\n{_NO_FORCING}")
            self._dry_run(grammar)
            return grammar
        grammar = _rules_to_lark(source)
        # The lexer is lazy, so an intersection that is too costly would otherwise fail in the middle of a reply.
        for terminal in source.terminals.values():
            if _has_costly_intersection(terminal):
                self._dry_run(_rules_to_lark(one_terminal(terminal)), terminal)
        if source.has_patterns or len(grammar) > _SMALL_GRAMMAR_CHARS:
            self._dry_run(grammar)
        return grammar

    def load(self, compiled: Any) -> Callable[[], Recognizer]:
        end_token = self._tokenizer.eos_token
        tight = self._initial_matcher(compiled, _TIGHT_LIMITS)
        roomy = functools.cache(lambda: self._initial_matcher(compiled, _ROOMY_LIMITS))  # few grammars ever need it
        return functools.partial(
            GuidanceRecognizer,
            lambda: GuidanceParser(tight, end_token, is_tight=True),
            lambda: GuidanceParser(roomy(), end_token, is_tight=False),
        )

    def _initial_matcher(self, grammar: str, limits: llguidance.LLParserLimits) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise RuntimeError(error_message(matcher))
        return matcher

    def _nested_grammar(self, rules: Rules) -> str:
        """Renders rules as a grammar within a user's, whose names and `%ignore` do not reach into it."""
        return f"%lark {{\n{self.compile(rules)}\n}}"

    def _dry_run(self, grammar: str, terminal: Regex | None = None) -> None:
        """Loads the grammar and computes its first mask, or raises `DeclinedError`.

        If the grammar is just `terminal`, masks are also computed for the first bytes of its shortest match.
        """
        sample = (terminal and terminal.shortest_match) or ""
        try:
            initial = self._initial_matcher(grammar, _DRY_RUN_LIMITS)
            parser = GuidanceParser(initial, self._tokenizer.eos_token, is_tight=False)
            parser.compute_mask()
            for byte in sample.encode()[:_DRY_RUN_BYTES]:
                parser.consume_token(self._token_of_byte.get(byte, 0))
                parser.compute_mask()
        except RuntimeError as error:
            raise DeclinedError(error, terminal) from None


def _has_costly_intersection(regex: Regex) -> bool:
    """Whether the expression holds any intersection but the cheap kind: one expression, less some literal texts."""
    if regex.is_classical:
        return False
    if regex.kind == "intersection":
        excluded = [part.parts[0] for part in regex.parts if part.kind == "complement"]
        is_cheap = len(regex.parts) - len(excluded) == 1 and all(part.is_literal_set for part in excluded)
        if not is_cheap:
            return True
    return any(map(_has_costly_intersection, regex.parts))


def _character_rules(grammar: Ebnf) -> Rules:
    """The grammar with a terminal for each character, which leaves the greedy lexer nothing to decide."""
    if grammar.leaves or grammar.attributes:
        raise DeclinedError("it does not take GBNF with tokens, macros or rule attributes")
    labels = {name: f"rule_{index}" for index, name in enumerate(grammar.rules)} | {EBNF_ROOT: ROOT}
    terminals: dict[Regex, str] = {}

    def convert(node: Regex) -> Regex:
        if node.kind == "rule_ref":
            return rule_ref(labels[node.args[0]])
        if node.kind == "literal" and len(node.args[0]) != 1:
            return concat(*(convert(literal(char)) for char in node.args[0]))
        if node.parts:
            return map_parts(node, convert)
        return rule_ref(terminals.setdefault(node, f"T{len(terminals)}"))

    rules = {labels[name]: convert(body) for name, body in grammar.rules.items()}
    return Rules(rules, {label: regex for regex, label in terminals.items()})


def _rules_to_lark(grammar: Rules) -> str:
    shared = _name_shared_parts(grammar)
    lines = [_NO_FORCING]
    for label, body in grammar.rules.items():
        lines.append(f"{label}: {render(body, _rule_leaf)}")
    for label, terminal in grammar.terminals.items():
        if terminal.kind in _LARK_OPERATORS and not shared.keys().isdisjoint(terminal.parts):
            parts = (shared.get(part) or _render_terminal(part) for part in terminal.parts)
            lines.append(f"{label}: {_LARK_OPERATORS[terminal.kind].join(parts)}")
        else:
            lines.append(f"{label}: {shared.get(terminal) or _render_terminal(terminal)}")
    for part, label in shared.items():
        lines.append(f"{label}: {_render_terminal(part)}")
    return "\n".join(lines)


def _name_shared_parts(grammar: Rules) -> dict[Regex, str]:
    """Names the compound parts that terminals use more than once, so that each is written only once.

    Parsing regexes is most of llguidance's compile time.
    """
    compounds = (terminal for terminal in grammar.terminals.values() if terminal.kind in _LARK_OPERATORS)
    uses = Counter(part for terminal in compounds for part in terminal.parts)
    return {part: f"S{index}" for index, part in enumerate(uses) if uses[part] > 1 and part.kind in ("union", "concat")}


def _rule_leaf(regex: Regex) -> str | None:
    if regex.kind == "rule_ref":
        return str(regex.args[0])
    return '""' if regex is EPSILON else None


@functools.lru_cache(_CACHED_TERMINALS)
def _render_terminal(regex: Regex) -> str:
    return render(regex, _terminal_leaf)


def _terminal_leaf(regex: Regex) -> str | None:
    if regex.kind == "literal":
        return json.dumps(regex.args[0], ensure_ascii=False).replace("\x7f", r"\u007f")
    if regex.is_classical and not regex.is_literal_set:
        return f"/{render_rust(regex, rust_leaf)}/"
    return None
