"""llguidance's masks do not depend on the drafts that were tried and rejected before."""

import pytest

from surefoot.structured.backends.guidance import GuidanceBackend
from surefoot.structured.backends.interface import Lark, MaskJob
from surefoot.structured.tokens.bitmask import allows

TOKENS = [b"(", b"[", b"x", b"x)", b"x]"]


@pytest.mark.parametrize("in_batch", [False, True])
def test_a_rejected_draft_leaves_no_mask_behind(in_batch):
    backend = GuidanceBackend(TOKENS)
    recognizer = backend.load(backend.compile(Lark(['start: "(" X ")" | "[" X "]"\nX: /x+/'])))()
    if in_batch:
        recognizer.compute_masks([MaskJob(recognizer, [0])], num_threads=1)
    else:
        recognizer.consume_token(0)
        recognizer.compute_mask()
        recognizer.rollback(1)
    assert recognizer.consume_token(1)
    mask = recognizer.compute_mask()
    assert [text for token, text in enumerate(TOKENS) if allows(mask, token)] == [b"x", b"x]"]
