"""Rewrites vLLM's other ways to write a command line into the one that the parser knows."""

import json
import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

from surefoot.engine.vllm.arguments import SHORT_FLAGS
from surefoot.engine.vllm.options import VLLM_OPTIONS, check_vllm_option
from surefoot.errors import OptionError

_FLAG = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)(?P<keys>(\.[\w-]+)*)(=(?P<value>.*))?", re.DOTALL)
_HUMAN_NUMBER = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])")


class CommandLine:
    """A command's words, with `--max_model_len`, `-tp`, `--model NAME` and `--speculative-config.method` rewritten.

    `flags` are the command's own, and `json_flags` those among them that take JSON. Other flags that are in
    `vllm_names` are taken out, into `vllm_options`.
    """

    def __init__(
        self, words: Sequence[str], flags: Collection[str], json_flags: Collection[str], vllm_names: Collection[str]
    ) -> None:
        self.words: list[str] = []
        self.vllm_options: dict[str, Any] = {}
        self._flags = flags
        self._json_flags = json_flags
        self._vllm_names = vllm_names
        self._objects: dict[str, dict[str, Any]] = {}  # by flag, from its dotted forms
        self._unread = list(words)
        while self._unread and self._unread[0] != "--":
            self._read(self._unread.pop(0))
        for flag, entries in self._objects.items():
            if any(word.partition("=")[0] == flag for word in self.words):
                raise OptionError(f"{flag} is given both whole and with dots; use one form")
            self.words.append(f"{flag}={json.dumps(entries)}")
        self.words += self._unread

    def _read(self, word: str) -> None:
        match = _FLAG.fullmatch(re.sub(r"^-O(\d)$", r"-O=\1", word))
        if match is None:
            self.words.append(word)
            return
        flag = SHORT_FLAGS.get(match["flag"], match["flag"]).replace("_", "-")
        keys = match["keys"].split(".")[1:]
        value = match["value"]
        if flag not in self._flags and flag.replace("--disable-", "--no-enable-") in self._flags:
            flag = flag.replace("--disable-", "--no-enable-")
        if not flag.startswith("--"):
            self.words.append(word)
        elif flag == "--model" and not keys:
            self.words.insert(0, self._take_value(flag, value))
        elif keys and flag in self._json_flags:
            _set_nested(self._objects.setdefault(flag, {}), keys, _as_json(self._take_value(flag, value)), flag)
        elif flag not in self._flags and (found := resolve_switch(flag[2:].replace("-", "_"), self._vllm_names)):
            self._read_vllm_option(flag, *found, keys, value)
        else:
            self.words.append(flag + match["keys"] + ("" if value is None else f"={value}"))

    def _read_vllm_option(self, flag: str, name: str, is_negated: bool, keys: list[str], text: str | None) -> None:
        default = VLLM_OPTIONS[name].default
        value: Any
        if isinstance(default, bool) or is_negated:
            value = bool(text is None or _as_json(text.lower())) != is_negated
        elif text is None and not self._has_value_next():
            check_vllm_option(name, True, flag)  # one that is refused anyway may be a switch
            raise _no_value_error(flag)
        else:
            value = _as_json(self._take_value(flag, text))
            while isinstance(default, list) and text is None and self._has_value_next():
                self._unread.pop(0)  # such an option is ignored at any value
        for key in reversed(keys):
            value = {key: value}
        check_vllm_option(name, value, flag)  # at once, as further values of it would be taken for arguments
        self.vllm_options[name] = value

    def _has_value_next(self) -> bool:
        return bool(self._unread) and self._unread[0] != "--" and not _FLAG.fullmatch(self._unread[0])

    def _take_value(self, flag: str, attached: str | None) -> str:
        if attached is not None:
            return attached
        if not self._has_value_next():
            raise _no_value_error(flag)
        return self._unread.pop(0)


def resolve_switch(name: str, known: Collection[str]) -> tuple[str, bool] | None:
    """The known option that `name` means, and whether it is negated, as by `no_enable_x` or `disable_x`."""
    if name in known:
        return name, False
    for opposite in (name.removeprefix("no_"), re.sub(r"^disable_", "enable_", name)):
        if opposite in known:
            return opposite, True
    return None


def read_human_number(name: str, text: str) -> int | str:
    """Reads 32k as 32,000 and 32K as 32,768, and likewise m, g and t. Other text is returned as it is."""
    match = _HUMAN_NUMBER.fullmatch(text.strip())
    if match is None:
        return text
    digits, suffix = match.groups()
    if suffix.isupper() and "." in digits:
        raise OptionError(
            f"{name} cannot be {text!r}, as {suffix} is a power of 1,024 and takes no decimals; "
            f"write {digits}{suffix.lower()} for a power of 1,000"
        )
    base = 1024 if suffix.isupper() else 1000
    return int(Decimal(digits) * base ** ("kmgt".index(suffix.lower()) + 1))


def _as_json(text: str) -> Any:
    """The value that the text is in JSON, or else the text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _set_nested(entries: dict[str, Any], keys: list[str], value: Any, flag: str) -> None:
    for key in keys[:-1]:
        entries = entries.setdefault(key, {})
        if not isinstance(entries, dict):
            raise OptionError(f"{key} in {flag} is given both whole and with dots; use one form")
    entries[keys[-1]] = value


def _no_value_error(flag: str) -> OptionError:
    return OptionError(f"{flag} needs a value; give one after it")
