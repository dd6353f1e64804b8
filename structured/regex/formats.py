"""The string formats of JSON Schema. Each has a pattern for values that are surely valid, and one that every valid
value fits, for where a format must not hold."""

import functools

from surefoot.structured.regex import patterns
from surefoot.structured.regex.regex import Regex

_LEAP_YEAR = r"(\d{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
_DURATION = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({_HOURS})?|{_HOURS}|#W)".replace("#", r"\d{1,9}")

_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"


def _groups(count: int) -> str:
    """Up to `count` groups of an IPv6 address."""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{count - 1}}})?" if count else ""


_IPV6 = "|".join(
    [
        f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}",
        *(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8)),
        f"::([fF]{{4}}:)?{_IPV4}",
    ]
)
# A label with hyphens in its third and fourth places would have to be valid Punycode.
_LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_HOSTNAME = rf"(?=.{{1,63}}$){_HOST}"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+"


def _uri(letters: str, relative: bool) -> str:
    """RFC 3986, with `letters` as further unreserved characters."""

    def unit(more: str) -> str:
        return rf"([a-zA-Z0-9._~!$&'()*+,;=\-{letters}{more}]|%{_HEX}{{2}})"

    path = f"(/{unit(':@/')}*)?"
    rooted = rf"//({unit(':')}*@)?({unit('')}*|\[({_IPV6})\])(:\d{{0,5}})?{path}|/({unit(':@')}+{path})?"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{unit(':@')}+{path})?"
    if relative:
        start = f"({start}|{rooted}|{unit('@')}+{path})?"
    return rf"{start}(\?{unit(':@/?')}*)?(#{unit(':@/?')}*)?"


_FOREIGN = r"\u00a0-\ud7ff"
_VARIABLE = r"\w+(\.\w+)*(:[1-9]\d{0,2}|\*)?"
_POINTER = "(/([^~]|~[01])*)?"
_SPANS = "|".join(f"{least},[{least}-9]" for least in range(10))
_TIMES = rf"([*+?]\??|\{{(\d{{1,3}},?|{_SPANS}|\d,[1-9]\d\d?)\}})?"
_SET = r"\[\^?(a-z|A-Z|0-9|a-f|A-F|[\w .,:/@+*]|\\[dws.\-])+-?\]"
_SIMPLE = rf"([^\\^$|?*+()\[\]{{}}]|\\[dDwWsSnt\\^$.|?*+()\[\]{{}}/]|{_SET}){_TIMES}"

_FORMATS = {
    "date": (_DATE, r"^\d{4}-\d\d-\d\d$"),
    "time": (_TIME, r"^\d\d:\d\d:\d\d"),
    "date-time": (f"{_DATE}T{_TIME}", r"^\d{4}-\d\d-\d\d.\d\d:"),
    "duration": (_DURATION, "^[+-]?[Pp]"),
    "email": (_EMAIL, "@"),
    "idn-email": (_EMAIL, "@"),
    "hostname": (_HOSTNAME, r"^[\w.-]+$"),
    "idn-hostname": (_HOSTNAME, "^[^ /:@]+$"),
    "ipv4": (_IPV4, r"^\d+\.\d+\.\d+\.\d+$"),
    "ipv6": (_IPV6, "^[0-9a-fA-F]*:[0-9a-fA-F]*:"),
    "uuid": ("-".join(f"{_HEX}{{{size}}}" for size in (8, 4, 4, 4, 12)), "^.{8}-.{4}-.{4}-.{4}-"),
    "uri": (_uri("", relative=False), "^[a-zA-Z][a-zA-Z0-9+.-]*:"),
    "iri": (_uri(_FOREIGN, relative=False), "^[a-zA-Z][a-zA-Z0-9+.-]*:"),
    "uri-reference": (_uri("", relative=True), "^[^ ]*$"),
    "iri-reference": (_uri(_FOREIGN, relative=True), "^[^ ]*$"),
    "uri-template": (rf"([\w!#$&()*+,./:;=?@\[\]~-]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*", ""),
    "json-pointer": (_POINTER, "^(/|$)"),
    "relative-json-pointer": (rf"(0|[1-9]{{1,9}})(#|{_POINTER})", r"^\d"),
    "regex": (rf"({_SIMPLE}|[|^$]|\((\?:)?({_SIMPLE}|\|)*\){_TIMES})*", ""),
}
STANDARD = frozenset(_FORMATS)


@functools.cache
def format_regex(name: str, wide: bool) -> Regex:
    narrow, loose = _FORMATS[name]
    return patterns.containing(loose, wide=True) if wide else patterns.whole(narrow)
