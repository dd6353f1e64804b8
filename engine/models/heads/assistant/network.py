"""The network of Gemma 4's assistant. It has no KV cache of its own, so it never reads a prompt."""

import torch
from torch import Tensor

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.decoder import Decoder
from surefoot.engine.models.heads.assistant.checkpoint import AssistantCheckpoint, Centroids
from surefoot.engine.models.layers.cache import CacheUse
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.engine.models.layers.stack import LocalLayerStack
from surefoot.errors import ModelError
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import CacheSize
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.reference.layers import rms_norm
from surefoot.kernels.types import Linear, Masks, PagedBatch

_ROWS_SCORED_AT_ONCE = 32  # each gathers megabytes of the lm_head


class AssistantHead:
    """An `AssistantNetwork`. The target must be on one rank, and have its caches allocated first."""

    def __init__(
        self, checkpoint: AssistantCheckpoint, target: LanguageModel, kernels: Kernels, quant: QuantSpec | None = None
    ) -> None:
        assert isinstance(target, Decoder)
        assert isinstance(target.stack, LocalLayerStack)
        arch = checkpoint.architecture
        cache_use = CacheUse(frees_windows=True)  # as the target, whose blocks it reads
        reader = LayerReader(checkpoint.weights, arch, kernels, target.dtype, quant, target.context_length, cache_use)
        self.aux_hidden_state_layers = checkpoint.aux_layers
        self.width = arch.hidden_size
        self.feature_width = target.width
        self._target = target
        self._kernels = kernels
        self._pre_projection = reader.linear("pre_projection", self.width, 2 * target.width)
        self._post_projection = reader.linear("post_projection", target.width, self.width)
        self._stack = LocalLayerStack(kernels, arch.read_layers(reader), kv_owner=target.stack)
        self._final_norm = reader.norm(arch.final_norm_name, self.width)
        self._lm_head = _read_lm_head(checkpoint, reader, target.vocab_size)
        centroids = checkpoint.centroids
        self._clustered_lm_head = centroids and _ClusteredLmHead(reader, self._lm_head, centroids)
        checkpoint.check_all_read()

    def allocate_cache(self, size: CacheSize) -> None:
        self._stack.allocate_cache(size)

    def target_features(self, target_output: Tensor) -> Tensor:
        """[rows, feature_width]: the target's output, after its final norm."""
        return rms_norm(target_output, self._target.final_norm)

    def feedback(self, hidden: Tensor) -> Tensor:
        """[rows, width] -> [rows, feature_width]: stands in for the target's output at a draft token."""
        return self._post_projection(hidden)

    def forward(self, tokens: Tensor, features: Tensor, batch: PagedBatch) -> Tensor:
        """[rows], [rows, feature_width] -> [rows, width]. A row's position is the last that the target has run."""
        x = self._pre_projection(torch.cat([self._target.embed(tokens), features], dim=1))
        return self._kernels.rms_norm(self._stack(x, batch, 0, len(self._stack.layers)), self._final_norm)

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        if self._clustered_lm_head is None:
            return self._lm_head(hidden, wanted=wanted)
        return self._clustered_lm_head(hidden)[:, : self._target.vocab_size].contiguous()


def _read_lm_head(checkpoint: AssistantCheckpoint, reader: LayerReader, vocab_size: int) -> Linear:
    """The assistant's embedding serves only as its lm_head. With centroids, the rows that pad it are kept."""
    weights = checkpoint.weights
    embedding_name = "model.embed_tokens.weight"
    is_tied = checkpoint.ties_lm_head and "lm_head.weight" not in weights
    weights.mark_read([embedding_name])
    name = embedding_name if is_tied else "lm_head.weight"
    matrix = weights.matrix(name, checkpoint.draft_vocab_size, checkpoint.architecture.hidden_size)
    return reader.vocab_layer(matrix if checkpoint.centroids else matrix[:vocab_size])


class _ClusteredLmHead:
    """Scores only the tokens of the likeliest clusters. The others get a logit just below the least of those."""

    def __init__(self, reader: LayerReader, lm_head: Linear, centroids: Centroids) -> None:
        arch = reader.architecture
        ordering = reader.weights.unchecked_tensor("masked_embedding.token_ordering").long()
        if not ordering.flatten().sort().values.equal(torch.arange(arch.vocab_size)):
            raise ModelError(
                f"the token_ordering of {reader.weights.model_name!r} does not list each token once; download it again"
            )
        self._clusters = ordering.view(centroids.num_clusters, -1).to(reader.kernels.device, copy=True)
        self._centroids = reader.linear("masked_embedding.centroids", centroids.num_clusters, arch.hidden_size)
        self._top_k = centroids.top_k
        self._lm_head = lm_head

    def __call__(self, hidden: Tensor) -> Tensor:
        """[rows, width] -> [rows, stored vocab]"""
        tokens = self._clusters[self._centroids(hidden).topk(self._top_k).indices].flatten(1)  # [rows, candidates]
        chunks = zip(hidden.split(_ROWS_SCORED_AT_ONCE), tokens.split(_ROWS_SCORED_AT_ONCE), strict=True)
        scores = torch.cat([self._score(*chunk) for chunk in chunks])
        logits = (scores.amin(1, keepdim=True) - 1).repeat(1, self._clusters.numel())
        return logits.scatter_(1, tokens, scores)

    def _score(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        rows = self._lm_head.embed(tokens.flatten()).unflatten(0, tokens.shape)  # [rows, candidates, width]
        return torch.bmm(rows, hidden[:, :, None])[:, :, 0]
