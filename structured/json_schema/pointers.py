"""JSON pointers, which name a place in a schema or a reply."""


def json_pointer(base: str, *steps: object) -> str:
    """Appends keys and indices to a JSON pointer."""
    return base + "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)
