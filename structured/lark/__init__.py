"""Grammars in llguidance's Lark dialect. llguidance runs them, after they have been checked here.

1. `source` takes out each `%json` schema, and drops the priorities that llguidance refuses.
2. `schemas` compiles those with our schema layer, in the style that `json_options` reads from them.
3. `parser` reads the rest into rules and terminals.
4. `checks` finds what can never finish: a rule with no end, or a terminal that swallows what follows it.
"""
