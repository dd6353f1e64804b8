"""Tool calls: their text, and the grammar that keeps their arguments to their schemas.

A reply with calls alternates between fixed text and arguments. The fixed text before a call's arguments is the call's
*prefix*: for example `<tool_call>{"name": "get_weather", "arguments": {`.

Arguments that are not written in JSON are translated into it as they are read. So one JSON Schema grammar serves every
format, and the client gets the very text that the grammar has checked.
"""
