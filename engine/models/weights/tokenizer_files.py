"""Loads a tokenizer from a folder or the hub."""

import logging
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedTokenizerBase

from surefoot.engine.models.weights.file_store import FileStore
from surefoot.engine.models.weights.hub import HubError
from surefoot.engine.models.weights.model_files import SAFETENSORS_NAMES, VOCABULARY_FILES
from surefoot.errors import ModelError, one_line


def load_named_tokenizer(name: str | Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """Loads a tokenizer that the user has named apart from a model."""
    try:
        tokenizer = TokenizerFiles(name, None).load(trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers raises many kinds
        raise _unusable_error(name, one_line(error).partition("; ")[0]) from error
    if is_empty(tokenizer):
        raise _unusable_error(name, "it has no tokenizer.json")
    return tokenizer


def is_empty(tokenizer: PreTrainedTokenizerBase) -> bool:
    """transformers makes such a tokenizer for a model that has no tokenizer's files."""
    return len(tokenizer) <= len(tokenizer.all_special_ids)


def _unusable_error(name: str | Path, cause: str) -> ModelError:
    return ModelError(
        f"cannot load the tokenizer of {str(name)!r} ({cause}); give a folder, a hub name or a GGUF file that has one"
    )


class TokenizerFiles(FileStore):
    def load(self, **options: Any) -> PreTrainedTokenizerBase:
        """`options` are for `from_pretrained`. transformers takes a file that the hub fails to give for one that does
        not exist, so each file that matters is also asked for here."""
        tokenizer_config = self._read_json("tokenizer_config.json") or {}
        vocabulary = self._find("tokenizer.json") or self._find_rare("tekken.json", VOCABULARY_FILES)
        if not tokenizer_config.get("chat_template"):
            self._fetch_chat_template()
        if vocabulary is not None and vocabulary.name == "tekken.json":
            return self._convert_tekken(vocabulary, tokenizer_config.get("chat_template"))
        # With mistral-common installed, the default is its tokenizer, which has no template and hides its vocabulary.
        tokenizer: PreTrainedTokenizerBase = transformers.AutoTokenizer.from_pretrained(
            str(self.folder or self.name), revision=self.revision, mistral_format=False, **options
        )
        if tokenizer.eos_token is None:
            self._find("special_tokens_map.json")
        return tokenizer

    def _convert_tekken(self, path: Path, chat_template: str | None) -> PreTrainedTokenizerBase:
        """Reads Mistral's own format. `AutoTokenizer` would leave out its start token, end token and template."""
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        tokenizer: PreTrainedTokenizerBase = convert_tekken_tokenizer(str(path), chat_template)
        tokenizer.add_bos_token = True
        return tokenizer

    def _fetch_chat_template(self) -> None:
        """A base model has no template, and must still load offline. So only an error from the hub is raised."""
        try:
            self._find_rare("chat_template.jinja", signs_of_use=SAFETENSORS_NAMES)
        except HubError as error:
            if error.status is not None:
                raise
            message = "%r may have a chat_template.jinja, but it is not in the cache and the hub was not reached"
            logging.getLogger("surefoot").warning(message, self.name)
