"""Has a chat template render made-up chats, to find out what it can do."""

import re
from typing import Any

from transformers import PreTrainedTokenizerBase

QUESTION = {"role": "user", "content": "A probe question"}
ANSWER = {"role": "assistant", "content": "A probe answer"}
TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")


def render(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, Any]], **template_kwargs: Any) -> str:
    """The rendered chat, or an empty string if the template refuses it."""
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **template_kwargs))
    except Exception:  # a template is a program, and may fail in any way
        return ""


def render_reply(tokenizer: PreTrainedTokenizerBase, reply: dict[str, Any], **template_kwargs: Any) -> str:
    """What the template writes after `QUESTION` for this reply."""
    return render(tokenizer, [QUESTION, reply], **template_kwargs).partition(QUESTION["content"])[2]
