"""Patterns for the types that pydantic parses from a string, and describes loosely or with a format of its own."""

from collections.abc import Mapping
from typing import Any

Schema = dict[str, Any]

ASCII = r"^[\x00-\x7f]*$"
STRIPPED = r"^(\S([^]*\S)?)?$"
_NUMBER = r"\d{1,17}(\.\d{1,17})?"
COMPLEX = f"^-?{_NUMBER}(j|[+-]{_NUMBER}j)?$"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LABEL = r"[a-zA-Z\d]+(-[a-zA-Z\d]+)*"
# A host whose last label is a number is read as an address.
_HOST = rf"(({_LABEL}\.)*[a-zA-Z][a-zA-Z\d]*(-[a-zA-Z\d]+)*|{_IPV4})"
_PORT = r"(:([1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?"
_AUTHORITY = rf"([\w.~-]+(:[\w.~-]+)?@)?{_HOST}{_PORT}"
_SCHEME = r"(?!file:)[a-z][a-z\d+.-]*"


def _ipv4_network(prefix: int) -> str:
    """The networks with a prefix of this length, whose host bits must be zero."""
    num_whole, num_bits = divmod(prefix, 8)
    partial = [f"({'|'.join(map(str, range(0, 256, 256 >> num_bits)))})"] if num_bits else []
    octets = ([_OCTET] * num_whole + partial + ["0"] * 4)[:4]
    return r"\.".join(octets) + f"/{prefix}"


def _base64(extra: str) -> str:
    char = f"[A-Za-z0-9{extra}]"
    return f"^({char}{{4}})*({char}[AQgw]==|{char}{{2}}[AEIMQUYcgkosw048]=)?$"


_UUID = "^#{8}-#{4}-V#{3}-[89abAB]#{3}-#{12}$".replace("#", "[0-9a-fA-F]")  # V stands for the version
_IPV4_INTERFACE = rf"^{_IPV4}(/([12]?\d|3[0-2]))?$"
_IPV4_NETWORK = f"^({'|'.join(map(_ipv4_network, range(33)))})$"
_ENFORCED_FORMATS: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": _UUID.replace("V", str(version))} for version in range(1, 9)},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "ipv4interface": {"pattern": _IPV4_INTERFACE},
    "ipv4network": {"pattern": _IPV4_NETWORK},
    "fraction": {"pattern": r"^-?\d{1,17}(\.\d{1,17}|/[1-9]\d{0,16})?$"},
    "base64": {"pattern": _base64("+/")},
}


def with_format_enforced(schema: Schema) -> Schema:
    """Replaces a format of pydantic's own, which has no force in JSON Schema, with keywords that have."""
    keywords = _ENFORCED_FORMATS.get(str(schema.get("format")))
    if keywords is None or keywords.keys() & (schema.keys() - {"format"}):
        return schema
    return {name: value for name, value in schema.items() if name != "format"} | keywords


def with_pattern(schema: Schema, pattern: str) -> Schema:
    """The schema with one more pattern."""
    if "pattern" not in schema:
        return schema | {"pattern": pattern}
    return schema | {"allOf": [*schema.get("allOf", ()), {"pattern": pattern}]}


def url_schema(core: Mapping[str, Any]) -> Schema:
    """A URL with one of the type's schemes. The format `uri` alone admits hosts and ports that cannot be parsed."""
    schemes = [scheme.replace("+", r"\+") for scheme in core.get("allowed_schemes") or ()]
    forms = []
    if hosted := [scheme for scheme in schemes if scheme != "file"] if schemes else [_SCHEME]:
        forms.append(f"({'|'.join(hosted)})://{_AUTHORITY}([/?#]|$)")
    if ("file" in schemes or not schemes) and not core.get("host_required"):
        forms.append("file:///")
    if not schemes and not core.get("host_required"):
        forms.append("(mailto|tel|urn|data):[^/]")
    schema: Schema = {"type": "string", "format": "uri", "pattern": f"^({'|'.join(forms)})"}
    return schema | {"maxLength": core["max_length"]} if core.get("max_length") else schema
