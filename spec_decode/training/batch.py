"""Several examples laid end to end, in EAGLE's alignment.

Row i pairs the target's features at position i with token i + 1, and predicts token i + 2. A draft starts at each row
whose token is in the reply. Its step r takes token i + 1 + r at position i + r, and predicts token i + 2 + r.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from surefoot.spec_decode.training.examples import Example


class Batch:
    def __init__(self, examples: Sequence[Example], steps: int, device: torch.device) -> None:
        def joined(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts).to(device)

        self.row_counts = [len(example.features) for example in examples]
        self.start_counts = [example.reply_length - 1 for example in examples]
        self.features = joined([example.features for example in examples])  # [rows, taps, hidden]
        self.tokens = joined([example.tokens[1:] for example in examples])  # [rows]
        self.positions = joined([torch.arange(count) for count in self.row_counts])  # [rows]

        # [starts, steps] how far each step is from the end of its reply; a step past the end repeats the last one.
        left = joined([torch.arange(count, 0, -1) for count in self.start_counts])[:, None]
        left = left - torch.arange(steps, device=device)
        self.in_reply = left > 0
        left = left.clamp(min=1)

        def ends(counts: Sequence[int]) -> Tensor:
            return torch.tensor([*accumulate(counts)]).repeat_interleave(torch.tensor(self.start_counts)).to(device)

        self.rows = ends(self.row_counts)[:, None] - 1 - left  # [starts, steps] the row whose token a step takes
        self.answers = self.tokens[self.rows + 1]  # [starts, steps]
        self.labels = ends([example.reply_length for example in examples])[:, None] - left  # into the three below
        self.likeliest = joined([example.likeliest for example in examples])
        self.logprobs = joined([example.logprobs for example in examples])
        firsts = accumulate((len(example.masks) for example in examples), initial=0)
        self.mask_of = joined([example.mask_of + first for example, first in zip(examples, firsts, strict=False)])
        self.masks = joined([example.masks for example in examples])

    def forbidden(self, token_ids: Tensor) -> Tensor:
        """[masks, len(token_ids)]"""
        return self.masks[:, token_ids // 32] >> (token_ids % 32).int() & 1 == 0
