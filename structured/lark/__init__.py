"""Grammars in llguidance's Lark dialect. llguidance runs them, after they have been checked here.

1. `source` takes out each `%json` schema, for our schema layer, and drops the priorities that llguidance refuses.
2. `parser` reads the rest into rules and terminals.
3. `checks` finds what can never finish: a rule with no end, or a terminal that swallows what follows it.
"""
