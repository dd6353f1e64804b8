"""Runs an engine's target model directly, without the scheduler."""

import torch

from surefoot.kernels.types import PagedBatch
from tests.helpers import internals


def target_logits(llm, tokens, chunk_size):
    """The [tokens, vocab] logits of one sequence of up to 256 tokens, which is prefilled in chunks."""
    model = internals.target_model(llm)
    block_table = torch.arange(15, -1, -1)[None]
    logits = []
    for start in range(0, len(tokens), chunk_size):
        chunk = tokens[start : start + chunk_size]
        batch = PagedBatch.of(block_table, torch.tensor([0]), torch.tensor([start]), [len(chunk)], len(tokens))
        logits.append(model.logits(model.forward(chunk, batch)))
    return torch.cat(logits)


@torch.no_grad()
def transformers_logits(model, tokens):
    """The same from a transformers model. A delta net takes a token at a time, as its chunked scan rounds far more."""
    if "linear_attention" not in (getattr(model.config.get_text_config(), "layer_types", None) or ()):
        return model(tokens[None]).logits[0]
    cache = None
    logits = []
    for position, token in enumerate(tokens):
        output = model(token.view(1, 1), position_ids=torch.tensor([[position]]), cache=cache, use_cache=True)
        cache = output.cache
        logits.append(output.logits[0, 0])
    return torch.stack(logits)
