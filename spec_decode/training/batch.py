"""A training batch: several examples laid end to end, in EAGLE's alignment.

Row i pairs the target's aux hidden states at position i with token i + 1, and predicts token i + 2. A draft starts at
each row whose token is in the reply, except the reply's last. The draft's step r takes token i + 1 + r at position
i + r, and predicts token i + 2 + r.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from surefoot.spec_decode.training.examples import Example


class TrainingBatch:
    """The inputs and labels for unrolling every draft of some examples by `num_steps` draft tokens."""

    def __init__(self, examples: Sequence[Example], num_steps: int, device: torch.device) -> None:
        def concat(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts).to(device)

        # For each example.
        self.row_counts = [len(example.aux_hidden_states) for example in examples]
        self.draft_counts = [example.reply_length - 1 for example in examples]

        # For each row.
        self.aux_hidden_states = concat([example.aux_hidden_states for example in examples])  # [rows, layers, hidden]
        self.tokens = concat([example.tokens[1:] for example in examples])  # [rows]
        self.positions = concat([torch.arange(count) for count in self.row_counts])  # [rows]

        # For each token of the replies.
        self.top_token_ids = concat([example.top_token_ids for example in examples])  # [labels, NUM_TOP_TOKENS]
        self.top_logprobs = concat([example.top_logprobs for example in examples])  # [labels, NUM_TOP_TOKENS]
        offsets = accumulate((len(example.bitmasks) for example in examples[:-1]), initial=0)
        self.bitmask_indices = concat(  # [labels]
            [example.bitmask_indices + offset for example, offset in zip(examples, offsets, strict=True)]
        )
        self.bitmasks = concat([example.bitmasks for example in examples])  # [masks, ceil(vocab / 32)]

        # For each step of each draft, so [drafts, steps]. A step past the end of its reply repeats the last real one.
        tokens_left_at_start = concat([torch.arange(count, 0, -1) for count in self.draft_counts])
        tokens_left = tokens_left_at_start[:, None] - torch.arange(num_steps, device=device)
        self.in_reply = tokens_left > 0
        tokens_left = tokens_left.clamp(min=1)
        row_ends = self._example_ends(self.row_counts).to(device)
        label_ends = self._example_ends([example.reply_length for example in examples]).to(device)
        self.input_rows = row_ends - 1 - tokens_left  # the row whose token the step takes
        self.label_rows = label_ends - tokens_left  # the token that it predicts, as an index into [labels]
        self.label_tokens = self.tokens[self.input_rows + 1]

    def forbidden(self, token_ids: Tensor) -> Tensor:
        """Returns [masks, len(token_ids)]: whether each of `bitmasks` forbids each token."""
        bits = (self.bitmasks[:, token_ids // 32] >> (token_ids % 32).int()) & 1
        return bits == 0

    def _example_ends(self, lengths: Sequence[int]) -> Tensor:
        """Returns [drafts, 1]: where each draft's example ends, if examples of these lengths are laid end to end."""
        ends = torch.tensor(list(accumulate(lengths)))
        return ends.repeat_interleave(torch.tensor(self.draft_counts))[:, None]
