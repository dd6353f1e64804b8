"""JSON and server-sent events as the server writes them."""

import json

DONE_EVENT = "data: [DONE]\n\n"

# It writes ASCII, so that no character of a reply can pass for the end of a line.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
to_json = _ENCODER.encode


def to_json_in_pieces(value: object) -> str:
    """The same text as `to_json`. It is slower, but lets other threads run meanwhile."""
    return "".join(_ENCODER.iterencode(value))


def data_event(json_text: str) -> str:
    return f"data: {json_text}\n\n"
