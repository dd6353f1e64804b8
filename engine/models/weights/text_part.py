"""Finds the text part among a multimodal checkpoint's tensors."""

import re
from collections.abc import Collection

# transformers has saved the text part under each of these.
_TEXT_PREFIX = re.compile(r"(model\.)?language_model\.(model\.)?")
_LM_HEAD = "lm_head."


def text_names(stored_names: Collection[str]) -> dict[str, str]:
    """Maps the names that a text-only model has to the stored ones. A text-only checkpoint keeps all of its own."""
    if not any(map(_TEXT_PREFIX.match, stored_names)):
        return {name: name for name in stored_names}
    names = {name: name for name in stored_names if name.startswith(_LM_HEAD)}
    for stored_name in stored_names:
        if match := _TEXT_PREFIX.match(stored_name):
            rest = stored_name[match.end() :]
            names[rest if rest.startswith(_LM_HEAD) else f"model.{rest}"] = stored_name
    return names
