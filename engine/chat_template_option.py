"""Reads the `chat_template` option, which is a template's text or its file."""

from pathlib import Path

from surefoot.errors import OptionError
from surefoot.files import read_document, read_text

_JINJA_OPENERS = ("{{", "{%")


def read_chat_template(source: str | Path) -> str:
    """Returns the template's text. Its syntax is checked later, by the tokenizer that will run it."""
    is_text = isinstance(source, str) and _has_jinja(source)
    template = str(source) if is_text else _read_file(Path(source))
    if not (_has_jinja(template) and "messages" in template):
        name = "chat_template" if is_text else f"the chat template file {str(source)!r}"
        raise OptionError(f"{name} never reads `messages`; give a Jinja template, as in a model's chat_template.jinja")
    return template.replace("\r\n", "\n").replace("\r", "\n")


def _has_jinja(text: str) -> bool:
    return any(opener in text for opener in _JINJA_OPENERS)


def _read_file(path: Path) -> str:
    """A JSON file, such as tokenizer_config.json, has its template under a key."""
    if path.suffix.lower() != ".json":
        return read_text(path, "chat template")
    document = read_document(path, "chat template")
    template = document.get("chat_template") if isinstance(document, dict) else None
    if not isinstance(template, str):
        raise OptionError(f"{str(path)!r} has no text under the key chat_template; give the .jinja file")
    return template
