"""Characters whose UTF-8 is unfinished, as it is where a token ends in the middle of one."""

import codecs
import re

_MIN_CODE_POINT_BY_LENGTH = {2: 0x80, 3: 0x800, 4: 0x10000}
_BITS_PER_CONTINUATION_BYTE = 6
_LEAD_AND_CONTINUATION_BYTES = re.compile(rb"[\xc2-\xf4][\x80-\xbf]*")


def _encoded_length(lead_byte: int) -> int:
    if lead_byte < 0xE0:
        return 2
    return 3 if lead_byte < 0xF0 else 4


def num_missing_bytes(data: bytes) -> int:
    """If `data` is the valid start of a single character, how many bytes it lacks. Otherwise 0."""
    if not _LEAD_AND_CONTINUATION_BYTES.fullmatch(data):
        return 0
    try:
        _, num_decoded = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return 0
    return 0 if num_decoded else _encoded_length(data[0]) - len(data)


def code_point_range(partial_char: bytes) -> tuple[int, int]:
    """The first and last code point whose UTF-8 starts with these bytes."""
    length = _encoded_length(partial_char[0])
    known_bits = partial_char[0] & (0x7F >> length)
    for byte in partial_char[1:]:
        known_bits = (known_bits << _BITS_PER_CONTINUATION_BYTE) | (byte & 0x3F)
    num_free_bits = _BITS_PER_CONTINUATION_BYTE * (length - len(partial_char))
    first = max(known_bits << num_free_bits, _MIN_CODE_POINT_BY_LENGTH[length])
    return first, ((known_bits + 1) << num_free_bits) - 1
