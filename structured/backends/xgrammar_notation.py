"""Renders grammars in xgrammar's EBNF, and in its Lark."""

import functools
import json
from collections.abc import Sequence

from surefoot.structured.backends.interface import EBNF_ROOT, ROOT, DeclinedError, Ebnf, Lark, Macro, Rules, TokenChoice
from surefoot.structured.backends.notation import RenderLeaf, render
from surefoot.structured.regex.char_ranges import Ranges
from surefoot.structured.regex.regex import ANY_CHAR, EPSILON, Regex, concat

_MAX_AUTOMATON_STATES = 1000
# The ranges beyond ASCII in one terminal. xgrammar's compile is quadratic in them, and \p{L} alone has about 700.
_MAX_WIDE_RANGES = 12_000


def render_ebnf(grammar: Rules | Ebnf, token_bytes: Sequence[bytes], may_follow_text: bool = False) -> str:
    """The grammar's text, or `DeclinedError`.

    `token_bytes` gives the ids of the tokens that it names. `may_follow_text` is for one that is only part of a reply.
    """
    if isinstance(grammar, Rules):
        return _RulesWriter(grammar).text
    labels = {name: f"rule_{index}" for index, name in enumerate(grammar.rules)}
    # xgrammar's masks assume that nothing follows its root, so no rule may refer to that.
    lines = [f"root ::= {labels[EBNF_ROOT]}"]
    after_text = _leaves_after_text(grammar, may_follow_text)
    for name, leaf in grammar.leaves.items():
        if isinstance(leaf, Macro):
            labels[name] = "".join(piece if isinstance(piece, str) else labels[piece.args[0]] for piece in leaf.pieces)
        else:
            labels[name] = f"token_{len(lines)}"
            lines.append(f"{labels[name]} ::= {_token_choice(leaf, token_bytes, name in after_text)}")

    def render_leaf(regex: Regex) -> str | None:
        if regex.kind == "rule_ref":
            return labels[regex.args[0]]
        # An attribute such as `lazy` gives the form of a rule a meaning.
        return _text_leaf(regex) if grammar.attributes else _text_leaf(regex) or tails.render(regex)

    tails = _TailRules(render_leaf, " ::=")
    for name, body in grammar.rules.items():
        lines.append(f"{labels[name]}{grammar.attributes.get(name, '')} ::= {render(body, render_leaf)}")
    return "\n".join([*lines, *tails.lines])


def render_lark(grammar: Lark) -> str:
    """The user's text, with each schema's rules as a grammar of their own, which the user's names do not reach."""
    return "".join(
        piece if isinstance(piece, str) else f"%lark {{\n{_RulesWriter(piece, is_lark=True).text}\n}}"
        for piece in grammar.pieces
    )


def _leaves_after_text(grammar: Ebnf, may_follow_text: bool) -> set[str]:
    """The leaves that may come straight after a character, and so in the middle of a token."""
    if not grammar.leaves or any(isinstance(leaf, Macro) for leaf in grammar.leaves.values()):
        return set(grammar.leaves)
    leaves: set[str] = set()
    ends_with_text = {(EBNF_ROOT, may_follow_text): False}  # by rule, and by whether it starts after text

    @functools.cache
    def walk(node: Regex, after_text: bool) -> bool:
        """Whether what follows the node may come straight after a character."""
        match node.kind:
            case "rule_ref" if node.args[0] in grammar.rules:
                return ends_with_text.setdefault((node.args[0], after_text), False)
            case "rule_ref":
                leaves.update(node.args if after_text else ())
                return False
            case "union":
                return True in [walk(part, after_text) for part in node.parts]
            case "concat":
                for part in node.parts:
                    after_text = walk(part, after_text)
                return after_text
            case "repeat":
                after_one = walk(node.parts[0], after_text)
                return walk(node.parts[0], after_one) or after_one or after_text
        return after_text or node is not EPSILON

    previous = None
    while ends_with_text != previous:
        previous = dict(ends_with_text)
        walk.cache_clear()
        for name, after_text in previous:
            ends_with_text[name, after_text] |= walk(grammar.rules[name], after_text)
    return leaves


def _token_choice(choice: TokenChoice, token_bytes: Sequence[bytes], may_follow_text: bool) -> str:
    ids = []
    for name in choice.tokens:
        try:
            token = token_bytes.index(name.encode()) if isinstance(name, str) else name
        except ValueError:
            raise DeclinedError(f"the tokenizer has no token {str(name)[:60]!r}") from None
        if token >= len(token_bytes) or not (token_bytes[token] or choice.is_negated):
            raise DeclinedError(f"the tokenizer has no token with the id {token}")
        ids.append(token)
    macro = "Token"
    if choice.is_negated and may_follow_text:
        # ExcludeToken would also match the rest of a token that the text has begun. A list is exact, but is large.
        ids = sorted({token for token, raw in enumerate(token_bytes) if raw}.difference(ids))
    elif choice.is_negated:
        macro = "ExcludeToken"
        # Otherwise it would allow the empty tokens, and the end token that lies just past the vocabulary.
        ids += [token for token, raw in enumerate([*token_bytes, b""]) if not raw]
    return f"{macro}({','.join(map(str, ids))})"


def _char_class(ranges: Ranges, is_lark: bool = False) -> str:
    text = "[" + "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges) + "]"
    return f"/{text}/" if is_lark else text


def _text_leaf(regex: Regex, is_lark: bool = False) -> str | None:
    if regex.kind == "char_class":
        return _char_class(regex.args, is_lark)
    if regex.kind == "literal":
        nul = _char_class(((0, 0),), is_lark)
        literals = (json.dumps(piece, ensure_ascii=False) for piece in regex.args[0].split("\0"))
        return f" {nul} ".join(literals)
    return None


class _TailRules:
    """Moves the end of a sequence to a rule of its own, if it has a wide class that comes after a rule or a group.

    xgrammar takes what follows a rule as its look-ahead, and there it keeps only the low byte of each end of a range.
    So after `("a" | b)`, the class `[\\u0430-\\u044f]` would pass for `[0-O]`, and masks would be wrong.
    """

    def __init__(self, render_leaf: RenderLeaf, defines: str) -> None:
        self.lines: list[str] = []
        self._render_leaf = render_leaf
        self._defines = defines
        self._num_rules = 0

    def render(self, regex: Regex) -> str | None:
        """The text of a sequence that needs such rules, which are added to `lines`. None for any other regex."""
        if regex.kind != "concat":
            return None
        runs: list[list[Regex]] = [[]]
        follows_rule = False
        for part in regex.parts:
            chars = part.parts[0] if part.kind == "repeat" else part
            if follows_rule and chars.kind == "char_class" and chars is not ANY_CHAR and chars.args[-1][1] > 0xFF:
                runs.append([])
                follows_rule = False
            runs[-1].append(part)
            follows_rule |= part.kind != "literal" and chars.kind != "char_class"
            follows_rule |= part.kind == "repeat" and part.args[1:] != (0, None)
        if len(runs) == 1:
            return None
        texts = [render(concat(*run), self._render_leaf) for run in runs]
        text = texts.pop()
        while texts:
            self._num_rules += 1
            self.lines.append(f"tail_{self._num_rules}{self._defines} {text}")
            text = f"{texts.pop()} tail_{self._num_rules}"
        return text


class _RulesWriter:
    """Renders `Rules` as EBNF or as Lark, into `text`. Terminals become rules, which Lark names in lower case."""

    def __init__(self, grammar: Rules, is_lark: bool = False) -> None:
        self._is_lark = is_lark
        self._defines = ":" if is_lark else " ::="
        self._state_names: dict[Regex, str] = {}
        self._tails = _TailRules(self._render_leaf, self._defines)
        self._lines = [] if is_lark else [f"root ::= {ROOT}"]
        for name, body in (*grammar.rules.items(), *grammar.terminals.items()):
            self._current_body = body  # to blame if it is too large
            self._num_wide_ranges = 0
            self._lines.append(f"{name.lower()}{self._defines} {render(body, self._render_leaf)}")
        self.text = "\n".join([*self._lines, *self._tails.lines])

    def _render_leaf(self, regex: Regex) -> str | None:
        if regex.kind == "rule_ref":
            return str(regex.args[0]).lower()
        if regex.kind == "char_class":
            return self._char_class(regex.args)
        if regex.is_classical or regex.kind == "union":
            return _text_leaf(regex, self._is_lark) or self._tails.render(regex)
        return self._add_automaton(regex)

    def _char_class(self, ranges: Ranges) -> str:
        self._num_wide_ranges += sum(high > 0x7F for _, high in ranges)
        if self._num_wide_ranges > _MAX_WIDE_RANGES:
            reason = f"the rules on a string need over {_MAX_WIDE_RANGES:,} ranges of characters"
            raise DeclinedError(reason, self._current_body)
        return _char_class(ranges, self._is_lark)

    def _add_automaton(self, start: Regex) -> str:
        """Adds a rule for each state of the expression's automaton, and returns the name of the first.

        This is how intersections and complements are written, since EBNF has neither.
        """
        queue: list[Regex] = []

        def name_of(state: Regex) -> str:
            if state not in self._state_names:
                self._state_names[state] = f"state_{len(self._state_names)}"
                queue.append(state)
            return self._state_names[state]

        start_name = name_of(start)
        for state in queue:  # `name_of` extends the queue
            if len(self._state_names) > _MAX_AUTOMATON_STATES:
                reason = f"combined rules on strings need over {_MAX_AUTOMATON_STATES} states"
                raise DeclinedError(reason, self._current_body)
            alternatives = [render(EPSILON, self._render_leaf)] if state.is_nullable else []
            for next_state, ranges in state.transitions.items():
                if next_state.shortest_match is not None:
                    alternatives.append(f"{self._char_class(ranges)} {name_of(next_state)}")
            self._lines.append(f"{name_of(state)}{self._defines} {' | '.join(alternatives)}")
        return start_name
