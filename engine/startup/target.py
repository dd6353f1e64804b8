"""Opens the target's checkpoint, and applies the options that replace or adopt its chat template and sampling."""

import logging
from pathlib import Path

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from surefoot.engine.config import EngineConfig
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.opening import open_checkpoint
from surefoot.errors import OptionError, one_line
from surefoot.sampling.generation_config import read_generation_config, sampling_entries, sampling_options

logger = logging.getLogger("surefoot")


def open_target(model: str | Path | Checkpoint, config: EngineConfig) -> Checkpoint:
    """Opens the model unless it is open already, and puts the `chat_template` option on its tokenizer."""
    if not isinstance(model, Checkpoint):
        model = open_checkpoint(model, config.revision, config.trust_remote_code, config.tokenizer)
    if config.chat_template is not None:
        _set_chat_template(model.tokenizer, str(config.chat_template))
    return model


def _set_chat_template(tokenizer: PreTrainedTokenizerBase, template: str) -> None:
    """Tries the template on one message, as only transformers knows the tags and filters that it may use."""
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], chat_template=template, tokenize=False)
    except TemplateSyntaxError as error:
        raise OptionError(
            f"chat_template is not valid Jinja at line {error.lineno} ({one_line(error.message or error)}); correct it"
        ) from None
    except Exception as error:  # a template may rightly refuse this chat, such as for want of a system message
        logger.warning("chat_template fails on a chat of one user message (%s)", one_line(error))
    tokenizer.chat_template = template


def with_generation_config(config: EngineConfig, target: Checkpoint) -> EngineConfig:
    """Merges the entries that `generation_config` names into `override_generation_config`, where requests find them."""
    if config.generation_config == "off":
        if not {"generation_config", "override_generation_config"} & config.model_fields_set:
            _report_recommended_sampling(target)
        return config
    if config.generation_config == "auto":
        source = target.name
        document = target.generation_config
    else:
        source = str(config.generation_config)
        document = read_generation_config(Path(source))
    entries = sampling_entries(document) | config.override_generation_config
    try:
        sampling_options(entries)
    except OptionError as error:
        raise OptionError(
            f"in the generation config of {source!r}, {error}; replace it with override_generation_config"
        ) from None
    return config.model_copy(update={"override_generation_config": entries})


def _report_recommended_sampling(target: Checkpoint) -> None:
    entries = sampling_entries(target.generation_config)
    entries.pop("max_new_tokens", None)  # a limit, which does not change how tokens are drawn
    if entries:
        logger.warning(
            "the model recommends %s; set generation_config to auto to make that the default, or to off to hide this",
            one_line(", ".join(f"{key}={value}" for key, value in entries.items())),
        )
