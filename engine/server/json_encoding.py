"""JSON as the server writes it."""

import json

# In ASCII, so that no character of a reply can pass for the end of a line.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
to_json = _ENCODER.encode


def to_json_in_pieces(value: object) -> str:
    """Slower, but other threads run meanwhile."""
    return "".join(_ENCODER.iterencode(value))
