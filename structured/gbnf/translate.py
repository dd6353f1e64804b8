"""Takes a GBNF grammar from its text to the rules that a backend gets."""

from collections.abc import Mapping

from surefoot.errors import GrammarError
from surefoot.structured.backends.interface import EBNF_ROOT, Ebnf, Macro
from surefoot.structured.gbnf.parser import ParsedGbnf, parse_gbnf
from surefoot.structured.gbnf.simplify import simplify
from surefoot.structured.notes import SchemaNote
from surefoot.structured.regex.regex import NOTHING, Regex
from surefoot.structured.rule_analysis import finishing_nodes, listed, map_parts, reachable_rules, references

_MAX_NOTES = 20


def translate_gbnf(text: str, notes: list[SchemaNote]) -> Ebnf:
    """Returns rules that admit exactly what the text does, and adds to `notes`. Raises `GrammarError`."""
    grammar = parse_gbnf(text)
    if EBNF_ROOT not in grammar.rules:
        raise GrammarError(f"the grammar has no rule named {EBNF_ROOT!r}; add one, as that is where it starts")
    macros = [leaf for leaf in grammar.leaves.values() if isinstance(leaf, Macro)]
    roots = [EBNF_ROOT, *(piece.args[0] for macro in macros for piece in macro.pieces if isinstance(piece, Regex))]
    try:
        rules = _without_endless_rules(grammar, roots)
        regex = None
        if not grammar.attributes:  # an attribute such as `lazy` gives the form of a rule a meaning
            rules, regex = simplify(rules, roots)
    except RecursionError:
        raise GrammarError("the grammar's repeats are nested too deeply; simplify them") from None
    notes += grammar.notes[:_MAX_NOTES]
    if regex is not None:
        rules = {name: rules[name] for name in reachable_rules(rules, [EBNF_ROOT])}  # no macro is in use
    leaves = {name: grammar.leaves[name] for body in rules.values() for name in references(body) if name not in rules}
    return Ebnf(rules, leaves, grammar.attributes, regex)


def _without_endless_rules(grammar: ParsedGbnf, roots: list[str]) -> dict[str, Regex]:
    """The rules that the roots reach, less every branch that can never finish, which would trap a reply."""
    rules = {name: grammar.rules[name] for name in reachable_rules(grammar.rules, roots)}
    finishing = finishing_nodes(rules, lambda leaf: True)
    endless = [name for name, body in rules.items() if body not in finishing]
    if any(rules[root] not in finishing for root in roots):
        raise GrammarError(
            f"the grammar can never finish, as no text completes {listed(endless)}; "
            "give each rule an alternative that ends"
        )
    for name in endless:
        reason = "no text completes this rule, so the alternatives that need it are left out"
        grammar.notes.append(SchemaNote("narrowed", name, f"line {grammar.lines[name]}", reason))
    return _pruned(rules, finishing) if endless else rules


def _pruned(rules: Mapping[str, Regex], finishing: set[Regex]) -> dict[str, Regex]:
    def prune(node: Regex) -> Regex:
        return map_parts(node, prune) if node in finishing else NOTHING

    return {name: prune(body) for name, body in rules.items() if body in finishing}
