"""The layers of Gemma 4's assistant."""

from dataclasses import dataclass, replace
from typing import Any

from surefoot.engine.models.families.gemma import Gemma3
from surefoot.engine.models.families.gemma4 import Gemma4
from surefoot.engine.models.layers.attention import AttentionSettings


@dataclass(frozen=True, kw_only=True)
class Gemma4Assistant(Gemma4):
    """Gemma 4's layers without keys or values. Each reads those of the target's last layer of its type."""

    target: Gemma4

    @classmethod
    def unsupported_setting(cls, config: Any) -> str | None:
        """Skips Gemma 4's own checks, which are of parts that an assistant lacks."""
        return super(Gemma4, cls).unsupported_setting(config)

    def attention_settings(self, index: int) -> AttentionSettings:
        settings = Gemma3.attention_settings(self, index)
        if self.windows[index]:
            settings = replace(settings, kv_heads=self.window_kv_heads, head_dim=self.window_head_dim)
        # A query stands at the anchor's position, which has no key yet. So it runs one position earlier, rotated on.
        rope = replace(settings.rope, position_offset=1)
        return replace(settings, rope=rope, kv_source_layer=self._source_layer(index))

    def mismatch(self) -> str | None:
        """What shows that its layers cannot read the target's KV cache."""
        for index in range(self.num_layers):
            source_layer = self._source_layer(index)
            if source_layer is None:
                return f"the target has no layer whose sliding window is {self.windows[index]}"
            own = self.attention_settings(index)
            theirs = self.target.attention_settings(source_layer)
            if (own.kv_heads, own.head_dim) != (theirs.kv_heads, theirs.head_dim):
                return f"it reads {own.kv_heads} KV heads of {own.head_dim}, not {theirs.kv_heads} of {theirs.head_dim}"
        return None

    def _source_layer(self, index: int) -> int | None:
        layers = range(self.target.num_kv_layers)
        return max((layer for layer in layers if self.target.windows[layer] == self.windows[index]), default=None)
