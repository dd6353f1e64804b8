"""Finds the text part, or the MTP head, among a checkpoint's tensors."""

import re
from collections.abc import Callable, Collection

# transformers has saved the text part under each of these.
_TEXT_PREFIX = re.compile(r"(model\.)?language_model\.(model\.)?")
_MTP_PREFIX = re.compile(r"(model\.)?(language_model\.(model\.)?)?mtp\.")
_LM_HEAD = "lm_head."

NameSelector = Callable[[Collection[str]], dict[str, str]]
"""Takes all the stored names, and maps the names of one part's tensors to theirs."""


def all_names(stored_names: Collection[str]) -> dict[str, str]:
    return {name: name for name in stored_names}


def mtp_names(stored_names: Collection[str]) -> dict[str, str]:
    """The tensors under `mtp.`, without that prefix."""
    return {name[match.end() :]: name for name in stored_names if (match := _MTP_PREFIX.match(name))}


def text_names(stored_names: Collection[str]) -> dict[str, str]:
    """Maps the names that a text-only model has to the stored ones. A text-only checkpoint keeps all of its own."""
    if not any(map(_TEXT_PREFIX.match, stored_names)):
        return all_names(stored_names)
    names = {name: name for name in stored_names if name.startswith(_LM_HEAD)}
    for stored_name in stored_names:
        if match := _TEXT_PREFIX.match(stored_name):
            rest = stored_name[match.end() :]
            names[rest if rest.startswith(_LM_HEAD) else f"model.{rest}"] = stored_name
    return names
