"""The schemas of dates and times: a zone only where the type needs one, and bounds as patterns.

ISO 8601 texts of one zone sort as their moments do, so a bound is a pattern on the leading digits.
"""

import datetime as dt
from collections.abc import Mapping
from typing import Any, NamedTuple

from surefoot.structured.regex.formats import DURATION_FORM

Schema = dict[str, Any]

_SHORT_DURATION = DURATION_FORM.replace("#", r"\d{1,6}")  # longer numbers overflow a timedelta
_ZONE_MARGIN = dt.timedelta(days=2)  # more than any two zones differ by
_DAY = dt.timedelta(days=1)


class _Bound(NamedTuple):
    value: Any  # a date, a time or a datetime
    is_lower: bool
    is_inclusive: bool


def date_schema(core: Mapping[str, Any]) -> Schema:
    bounds = _bounds(core, dt.date)
    if core.get("now_op"):
        bounds.append(_Bound(dt.date.today(), is_lower=core["now_op"] == "future", is_inclusive=False))
    return _string("date", [_beyond(each.value.isoformat(), each.is_lower, each.is_inclusive) for each in bounds])


def duration_schema() -> Schema:
    return {"type": "string", "description": "An ISO 8601 duration", "pattern": f"^{_SHORT_DURATION}$"}


def time_schema(core: Mapping[str, Any]) -> Schema:
    return _any_of(_forms("time", core.get("tz_constraint"), _bounds(core, dt.time)))


def datetime_schema(core: Mapping[str, Any]) -> Schema:
    bounds = _bounds(core, dt.datetime)
    if core.get("now_op"):  # today is left out, so that the schema stays the same all day
        is_future = core["now_op"] == "future"
        midnight = dt.datetime.combine(dt.date.today() + _DAY * is_future, dt.time()).astimezone()
        bounds.append(_Bound(midnight, is_lower=is_future, is_inclusive=False))
    zone_rule = core.get("tz_constraint")
    forms = _forms("date-time", zone_rule, bounds)
    if zone_rule != "naive" and any(bound.value.tzinfo for bound in bounds):  # other zones, clear of the bounds
        patterns = [_beyond(_with_margin(each).date().isoformat(), each.is_lower, True) for each in bounds]
        forms.append(_string("date-time", patterns + _zone_patterns(zone_rule)))
    return _any_of(forms)


def _bounds(core: Mapping[str, Any], kind: type[dt.date] | type[dt.time]) -> list[_Bound]:
    bounds = []
    for name in ("gt", "ge", "lt", "le"):
        if core.get(name) is not None:
            value = core[name] if isinstance(core[name], kind) else kind.fromisoformat(str(core[name]))
            bounds.append(_Bound(value, is_lower=name[0] == "g", is_inclusive=name[1] == "e"))
    return bounds


def _forms(format_name: str, zone_rule: str | int | None, bounds: list[_Bound]) -> list[Schema]:
    """The value without a zone and with one, as far as `zone_rule` allows. A bound's zone is the only one allowed."""
    patterns = [_clock_pattern(bound) for bound in bounds]
    forms = []
    if zone_rule in (None, "naive"):
        forms.append(_string(f"{format_name}-local", patterns))
    if zone_rule != "naive":
        offsets = [int(bound.value.utcoffset().total_seconds()) for bound in bounds if bound.value.tzinfo]
        zones = [pattern for rule in dict.fromkeys([zone_rule, *offsets]) for pattern in _zone_patterns(rule)]
        forms.append(_string(format_name, patterns + zones))
    return forms


def _zone_patterns(offset_seconds: str | int | None) -> list[str]:
    if not isinstance(offset_seconds, int):
        return []
    hours, minutes = divmod(abs(offset_seconds) // 60, 60)
    zone = rf"[{'-' if offset_seconds < 0 else '+'}]{hours:02}:{minutes:02}"
    return [f"({zone}|Z)$" if offset_seconds == 0 else f"{zone}$"]


def _clock_pattern(bound: _Bound) -> str:
    """The times whose clock reading is within the bound. Of the bound's own second, only its start may be written."""
    text = bound.value.replace(tzinfo=None, microsecond=0).isoformat()
    pattern = _beyond(text, bound.is_lower, is_inclusive=False)
    admits_start = not bound.is_lower if bound.value.microsecond else bound.is_inclusive
    return f"{pattern}|^{text}([^.]|$)" if admits_start else pattern


def _with_margin(bound: _Bound) -> dt.datetime:
    moment: dt.datetime = bound.value.replace(tzinfo=None)
    margin = _ZONE_MARGIN + _DAY
    if bound.is_lower:
        return min(moment, dt.datetime.max - margin) + margin
    return max(moment, dt.datetime.min + margin) - margin


def _beyond(text: str, is_after: bool, is_inclusive: bool) -> str:
    """A pattern for the texts of the same layout whose start sorts after `text`, or else before it."""
    pattern = "" if is_inclusive else None  # for the rest of the text; None matches nothing
    for char in reversed(text):
        choices = [] if pattern is None else [char + pattern]
        if char.isdigit() and char != ("9" if is_after else "0"):
            choices.append(f"[{int(char) + 1}-9]" if is_after else f"[0-{int(char) - 1}]")
        pattern = f"({'|'.join(choices)})" if len(choices) > 1 else next(iter(choices), None)
    return "^$" if pattern is None else f"^{pattern}"


def _string(format_name: str, patterns: list[str]) -> Schema:
    schema: Schema = {"type": "string", "format": format_name}
    if len(patterns) == 1:
        return schema | {"pattern": patterns[0]}
    return schema | {"allOf": [{"pattern": pattern} for pattern in patterns]} if patterns else schema


def _any_of(forms: list[Schema]) -> Schema:
    return forms[0] if len(forms) == 1 else {"anyOf": forms}
