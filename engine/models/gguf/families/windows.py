"""Reads which layers have a sliding window, for the architectures that have both kinds."""

from typing import Any

from surefoot.engine.models.gguf.families.base import GGUFFamily

_PATTERN = "attention.sliding_window_pattern"


def read_windows(family: GGUFFamily, default_period: int, default_window: int | None = None) -> dict[str, Any]:
    """A config's sliding_window and layer_types.

    The pattern either marks each layer, or is a period whose last layer has full attention. A window of 0 is none.
    """
    settings = family.settings
    window = settings.get("attention.sliding_window", int, default_window)
    if window < 0:
        raise settings.bad_value_error("attention.sliding_window")
    if isinstance(settings.values.get(_PATTERN), list):
        marks = family.read_by_layer(_PATTERN, int)
    else:
        period = settings.positive(_PATTERN, int, default_period)
        marks = [(layer + 1) % period for layer in range(family.num_layers)]
    layer_types = ["sliding_attention" if mark and window else "full_attention" for mark in marks]
    return {"sliding_window": window or None, "layer_types": layer_types}
