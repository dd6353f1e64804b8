"""Questions about a grammar's rules, whose bodies are `Regex`es with references. Each takes linear time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from surefoot.structured.regex.regex import Regex, concat, repeat, union

_MAX_NAMES_SHOWN = 5


def nodes_of(bodies: Iterable[Regex]) -> Iterator[Regex]:
    """Every distinct node of the bodies. References are not followed."""
    queue = list(dict.fromkeys(bodies))
    seen = set(queue)
    for node in queue:  # the queue grows during the loop
        yield node
        for part in node.parts:
            if part not in seen:
                seen.add(part)
                queue.append(part)


def references(body: Regex) -> list[str]:
    """The names that a body refers to."""
    return [node.args[0] for node in nodes_of([body]) if node.kind == "rule_ref"]


def reachable_rules(rules: Mapping[str, Regex], roots: Iterable[str]) -> list[str]:
    """The rules that the roots lead to. Each comes after those that it refers to, unless they form a cycle."""
    order = []
    seen = set()
    stack = [("", iter(roots))]
    while stack:
        name, unvisited = stack[-1]
        child = next((child for child in unvisited if child in rules and child not in seen), None)
        if child is None:
            stack.pop()
            order.append(name)
        else:
            seen.add(child)
            stack.append((child, iter(references(rules[child]))))
    return order[:-1]


def finishing_nodes(rules: Mapping[str, Regex], may_use: Callable[[Regex], bool]) -> set[Regex]:
    """The nodes that derive some text from only the leaves that `may_use` accepts.

    A leaf is a literal, a character class, or a name that is not in `rules`.
    """
    num_missing: dict[Regex, int] = {}  # how many more of its children must finish
    parents = defaultdict(list)
    for node in nodes_of(rules.values()):
        children = set(node.parts)
        if node.kind == "rule_ref" and node.args[0] in rules:
            children = {rules[node.args[0]]}
        for child in children:
            parents[child].append(node)
        if not children and node.kind != "union":
            num_missing[node] = 0 if may_use(node) else 1
        elif node.kind == "repeat":
            num_missing[node] = min(1, node.args[1])
        else:
            num_missing[node] = len(children) if node.kind == "concat" else 1

    finishing = [node for node, count in num_missing.items() if count == 0]
    for node in finishing:  # the list grows during the loop
        for parent in parents[node]:
            num_missing[parent] -= 1
            if num_missing[parent] == 0:
                finishing.append(parent)
    return set(finishing)


def map_parts(node: Regex, function: Callable[[Regex], Regex]) -> Regex:
    """The node with `function` applied to each of its parts."""
    match node.kind:
        case "concat":
            return concat(*map(function, node.parts))
        case "union":
            return union(*map(function, node.parts))
        case "repeat":
            return repeat(function(node.parts[0]), *node.args[1:])
    return node


def listed(names: list[str]) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
    return ", ".join(repr(name[:60]) for name in names[:_MAX_NAMES_SHOWN]) + more
