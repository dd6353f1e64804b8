"""Tool calls: their text, and the grammar that keeps their arguments to their schemas.

A reply with calls alternates between fixed text and JSON. The fixed text before a call's arguments, up to and including
their opening brace, is the call's *prefix*: for example `<tool_call>{"name": "get_weather", "arguments": {`.
"""
