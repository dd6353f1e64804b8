"""The string formats of JSON Schema, as regexes.

Each format has two patterns. The narrow one matches only valid strings, and serves where the format must hold. The wide
one is found in every valid string, and serves where the format must not hold.
"""

import functools

from surefoot.structured.regex import patterns
from surefoot.structured.regex.regex import Regex

_LEAP_YEAR = r"(\d{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_MONTH_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_MONTH_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_LOCAL_TIME = rf"{_HOUR_MINUTE}:[0-5]\d(\.\d{{1,9}})?"
_TIME = f"{_LOCAL_TIME}(Z|[+-]{_HOUR_MINUTE})"
# In the next two, # stands for a number.
_DURATION_TIME = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
DURATION_FORM = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({_DURATION_TIME})?|{_DURATION_TIME}|#W)"
_DURATION = DURATION_FORM.replace("#", r"\d{1,9}")

_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"


def _ipv6_groups(count: int) -> str:
    """Up to `count` groups of an IPv6 address."""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{count - 1}}})?" if count else ""


_IPV6 = "|".join(
    [
        f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}",
        *(f"{_ipv6_groups(before)}::{_ipv6_groups(7 - before)}" for before in range(8)),
        f"::([fF]{{4}}:)?{_IPV4}",
    ]
)
# A label with hyphens in its third and fourth places would have to be valid Punycode.
_LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_HOSTNAME = rf"(?=.{{1,63}}$){_HOST}"
_EMAIL_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_EMAIL_ATOM}(\.{_EMAIL_ATOM})*@{_LABEL}(\.{_LABEL})+"


def _uri(extra_unreserved: str, relative: bool) -> str:
    """The pattern for a URI of RFC 3986, or with `relative` for a URI reference."""

    def uri_char(extra: str) -> str:
        return rf"([a-zA-Z0-9._~!$&'()*+,;=\-{extra_unreserved}{extra}]|%{_HEX}{{2}})"

    path = f"(/{uri_char(':@/')}*)?"
    rooted = rf"//({uri_char(':')}*@)?({uri_char('')}*|\[({_IPV6})\])(:\d{{0,5}})?{path}|/({uri_char(':@')}+{path})?"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{uri_char(':@')}+{path})?"
    if relative:
        start = f"({start}|{rooted}|{uri_char('@')}+{path})?"
    return rf"{start}(\?{uri_char(':@/?')}*)?(#{uri_char(':@/?')}*)?"


_IRI_CHARS = r"\u00a0-\ud7ff"
_TEMPLATE_VARIABLE = r"\w+(\.\w+)*(:[1-9]\d{0,2}|\*)?"
_URI_TEMPLATE = (
    rf"([\w!#$&()*+,./:;=?@\[\]~-]|%{_HEX}{{2}}|\{{[+#./;?&]?{_TEMPLATE_VARIABLE}(,{_TEMPLATE_VARIABLE})*\}})*"
)
_POINTER = "(/([^~]|~[01])*)?"

# The `regex` format admits a subset of the syntax, with no nested groups.
_ORDERED_COUNTS = "|".join(f"{low},[{low}-9]" for low in range(10))  # as in {2,5}
_QUANTIFIER = rf"([*+?]\??|\{{(\d{{1,3}},?|{_ORDERED_COUNTS}|\d,[1-9]\d\d?)\}})?"
_CHAR_CLASS = r"\[\^?(a-z|A-Z|0-9|a-f|A-F|[\w .,:/@+*]|\\[dws.\-])+-?\]"
_REGEX_TERM = rf"([^\\^$|?*+()\[\]{{}}]|\\[dDwWsSnt\\^$.|?*+()\[\]{{}}/]|{_CHAR_CLASS}){_QUANTIFIER}"


# Each format's (narrow, wide) patterns.
_FORMATS = {
    "date": (_DATE, r"^\d{4}-\d\d-\d\d$"),
    "time": (_TIME, r"^\d\d:\d\d:\d\d"),
    "date-time": (f"{_DATE}T{_TIME}", r"^\d{4}-\d\d-\d\d.\d\d:"),
    # The two without a zone are from OpenAPI's registry of formats.
    "time-local": (_LOCAL_TIME, r"^\d\d:\d\d:\d\d[.\d]*$"),
    "date-time-local": (f"{_DATE}T{_LOCAL_TIME}", r"^\d{4}-\d\d-\d\d.\d\d:[:.\d]*$"),
    "duration": (_DURATION, "^[+-]?[Pp]"),
    "email": (_EMAIL, "@"),
    "idn-email": (_EMAIL, "@"),
    "hostname": (_HOSTNAME, r"^[\w.\x80-\U0010ffff-]+$"),
    "idn-hostname": (_HOSTNAME, "^[^ /:@]+$"),
    "ipv4": (_IPV4, r"^\d+\.\d+\.\d+\.\d+$"),
    "ipv6": (_IPV6, "^[0-9a-fA-F]*:[0-9a-fA-F]*:"),
    "uuid": ("-".join(f"{_HEX}{{{size}}}" for size in (8, 4, 4, 4, 12)), "^.{8}-.{4}-.{4}-.{4}-"),
    "uri": (_uri("", relative=False), "^[a-zA-Z][a-zA-Z0-9+.-]*:"),
    "iri": (_uri(_IRI_CHARS, relative=False), "^[a-zA-Z][a-zA-Z0-9+.-]*:"),
    "uri-reference": (_uri("", relative=True), "^[^ ]*$"),
    "iri-reference": (_uri(_IRI_CHARS, relative=True), "^[^ ]*$"),
    "uri-template": (_URI_TEMPLATE, ""),
    "json-pointer": (_POINTER, "^(/|$)"),
    "relative-json-pointer": (rf"(0|[1-9]{{1,9}})(#|{_POINTER})", r"^\d"),
    "regex": (rf"({_REGEX_TERM}|[|^$]|\((\?:)?({_REGEX_TERM}|\|)*\){_QUANTIFIER})*", ""),
}
STANDARD_FORMATS = frozenset(_FORMATS)


@functools.cache
def format_regex(name: str, wide: bool) -> Regex:
    return patterns.search_regex(wide_pattern(name), wide=True) if wide else patterns.fullmatch_regex(_FORMATS[name][0])


def wide_pattern(name: str) -> str:
    """A pattern that is found in every string of the format."""
    return _FORMATS[name][1]
