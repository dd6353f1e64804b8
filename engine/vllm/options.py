"""Ignores the vLLM options that are not needed here, and refuses those that Surefoot lacks."""

import logging
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from surefoot.engine.vllm.arguments import LACKING, NOT_NEEDED, OTHERS
from surefoot.errors import OptionError


class VllmOption(NamedTuple):
    """An argument of vLLM's that Surefoot does not have."""

    default: Any  # or a tuple of the values that ask for nothing
    note: str  # why it is not needed, or else what to do in its place
    is_lacking: bool

    def can_ignore(self, value: Any) -> bool:
        harmless = self.default if isinstance(self.default, tuple) else (self.default,)
        return not self.is_lacking or value in (None, "", {}, [], *harmless)


VLLM_OPTIONS = {
    name: VllmOption(default, note, is_lacking=table is LACKING)
    for table in (NOT_NEEDED, LACKING)
    for note, defaults in table.items()
    for name, default in defaults.items()
} | dict.fromkeys(OTHERS.split(), VllmOption(None, "leave it out", is_lacking=True))


def check_vllm_option(name: str, value: Any, spelling: str | None = None) -> None:
    """Raises if the value asks for something that Surefoot lacks. `spelling` is the name as the user wrote it."""
    option = VLLM_OPTIONS[name]
    if option.can_ignore(value):
        return
    # The value is named only where another would do, which also keeps a token out of the message.
    setting = "" if isinstance(option.default, bool | None) else f"={reprlib.repr(value)}"
    raise OptionError(f"vLLM's {spelling or name}{setting} is not supported; {option.note}")


def ignore_vllm_options(options: Mapping[str, Any]) -> None:
    """Checks options that are all in `VLLM_OPTIONS`, and says in one line that they are ignored."""
    notes = []
    for name, value in options.items():
        check_vllm_option(name, value)
        option = VLLM_OPTIONS[name]
        notes.append(f"{name} ({'that value asks for nothing' if option.is_lacking else option.note})")
    if notes:
        logging.getLogger("surefoot").warning("ignoring vLLM options that are not needed here: %s", "; ".join(notes))
