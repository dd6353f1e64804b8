"""Structural tags: free text with constrained calls in it. xgrammar makes the masks, and the guard filters them.

1. `format` reads a tag, and compiles each schema, pattern and grammar in it.
2. `layout` finds where each schema's value starts in a reply, as an automaton over the text around the values.
3. `recognizer` follows a reply with that automaton, and runs each schema's guard inside its values.
4. `validator` finds the values of a finished reply in the same way, for the last check.
"""
