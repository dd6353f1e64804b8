"""Turns the forecast text of a JSON reply into runs of tokens."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from surefoot.spec_decode.lookup.base import MIN_RUN_PRIOR, LookupToken, Run
from surefoot.spec_decode.lookup.canonical_tokenizer import CanonicalTokenizer
from surefoot.spec_decode.lookup.json.call_forecast import forecast_reply
from surefoot.spec_decode.lookup.json.follower import ReplyFollower, ReplyState
from surefoot.spec_decode.lookup.json.fragment import Fragment
from surefoot.spec_decode.lookup.json.prompt_values import PromptValues
from surefoot.spec_decode.lookup.json.state import Expect
from surefoot.structured.draft_masks import DraftMasks

# Where a token ends depends on the text after it, as far as a longer token might have reached.
_LOOKAHEAD_BYTES = 5
_MERGING_BYTES = b'" '  # tokenizers often join these with what follows
_BYTES_PER_TOKEN = 4  # a guess, to know how much text a run needs
_CERTAIN_TEXT_PRIOR = 0.99  # the model may still tokenize it otherwise
_BEGUN_FRAGMENT_PRIOR = 0.9  # at least, for the rest of a fragment whose first token was right
_MAX_EVIDENCE_FRAGMENTS = 3  # keeps the kinds of evidence bounded


class _Path(NamedTuple):
    """A text that may come next."""

    fragments: list[Fragment]
    text: bytes
    run_bytes: int  # the run's tokens start before this; the rest only shows where they end
    placeholder: bytes = b""  # stands for unknown text after it


class JsonDrafter:
    """Proposes the likely next tokens of a reply under a JSON Schema, or of a tool call."""

    def __init__(
        self, follower: ReplyFollower, prompt_values: PromptValues, tokenizer: CanonicalTokenizer, rank: int
    ) -> None:
        """With a `rank` of 1, it proposes only the first token of the second likeliest way to go on."""
        self._follower = follower
        self._prompt_values = prompt_values
        self._tokenizer = tokenizer
        self._rank = rank

    def lookup(self, draft_tokens: Sequence[int], max_len: int, grammar: DraftMasks | None) -> list[Run]:
        state = self._follower.state_after(draft_tokens)
        choices = [] if state is None else forecast_reply(state, self._prompt_values)
        if state is None or len(choices) <= self._rank:
            return []
        run_bytes = 1 if self._rank else max_len * _BYTES_PER_TOKEN
        run = self._tokenize(self._likeliest_path(state, choices[self._rank], run_bytes))
        return [run] if run else []

    def _likeliest_path(self, state: ReplyState, fragment: Fragment, run_bytes: int) -> _Path:
        """Follows a fragment with the likeliest ones, until the text is unknown, too doubtful or long enough."""
        fragments = []
        text = b""
        prior = 1.0
        while True:
            prior *= fragment.prior
            if prior < MIN_RUN_PRIOR:
                run_bytes = min(run_bytes, len(text) + 1)
            fragments.append(fragment)
            text += fragment.text
            lookahead = len(text) - run_bytes + 1
            if lookahead >= (2 * _LOOKAHEAD_BYTES if text[-1:] in _MERGING_BYTES else _LOOKAHEAD_BYTES):
                return _Path(fragments, text, run_bytes)
            next_state = state.after(fragment.text)
            if next_state is None:
                break
            state = next_state
            following = forecast_reply(state, self._prompt_values)
            if not following or not following[0].text:
                break
            fragment = following[0]
        run_bytes = min(run_bytes, len(text))
        json_state = state.open_json
        if json_state is not None and json_state.expect is Expect.VALUE:
            return _Path(fragments, text, run_bytes, b"0")
        is_complete = json_state is None or not (json_state.stack or json_state.text)
        return _Path(fragments, text, run_bytes, b"" if is_complete else b"x")

    def _tokenize(self, path: _Path) -> Run:
        """Returns the path's tokens, up to the first that would run past what is known."""
        token_bytes = self._tokenizer.token_bytes
        fragments = path.fragments
        run = []
        start = 0  # of the token, in the text
        index = 0  # of the fragment in which it starts
        fragment_start = 0
        for token in self._tokenizer.tokens(path.text + path.placeholder):
            end = start + len(token_bytes[token])
            if start >= path.run_bytes or end > len(path.text):
                break
            while fragment_start + len(fragments[index].text) <= start:
                fragment_start += len(fragments[index].text)
                index += 1
            evidence, prior = _rate_token(path, index, fragment_start, start, end)
            run.append(LookupToken(token, fragments[index].source, evidence, prior))
            start = end
        return run


def _rate_token(path: _Path, index: int, position: int, start: int, end: int) -> tuple[Hashable, float]:
    """Returns the evidence and the prior of the token `path.text[start:end]`.

    It starts in the fragment at `index`, which begins at `position`. A token is as doubtful as all the fragments that
    it overlaps. If it ends with a byte that often merges, then the next fragment counts too, unless that is copied from
    the prompt.
    """
    evidence = []
    prior = _CERTAIN_TEXT_PRIOR
    for text, kind, fragment_prior, source in path.fragments[index:]:
        if position > end or (position == end and (source != "grammar" or path.text[end - 1] not in _MERGING_BYTES)):
            break
        if kind is not None:
            is_begun = position < start
            evidence.append((kind, is_begun))
            prior *= max(fragment_prior, _BEGUN_FRAGMENT_PRIOR) if is_begun else fragment_prior
        position += len(text)
    return tuple(evidence[:_MAX_EVIDENCE_FRAGMENTS]), prior
