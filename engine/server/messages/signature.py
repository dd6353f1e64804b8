"""The signature of a thinking block, which clients send back with it.

It proves nothing, as a client may write any history that it likes. It carries thinking that a response has omitted.
"""

import base64

from surefoot.errors import OptionError

_PREFIX = "surefoot:"


def sign(omitted_thinking: str = "") -> str:
    return _PREFIX + base64.b64encode(omitted_thinking.encode()).decode()


def omitted_thinking(signature: str) -> str:
    """The thinking that `sign` put into the signature."""
    try:
        if not signature or signature.startswith(_PREFIX):
            return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        pass
    raise OptionError("a thinking block has no text, and a signature that this server did not write; leave it out")
