"""Chooses how each group of sequences drafts, by predicting the time per token in each mode.

With D the device's time for a step, H the host's, and M the host's time for the verifier's masks, a step takes:

    on a CPU                                       D + H + M
    on a GPU, if steps overlap                     max(D, H + M)
    on a GPU, if the host needs the last results   H + max(D, M), with the drafter's passes on the host's side
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from surefoot.spec_decode.adaptive.tuner import Tuner, lookup_units
from surefoot.spec_decode.plan import NO_DRAFTS, Choice, DraftPlan, Group, Mode

_MODE_PROBE_SHARE = 0.005  # of the time, which may be lost to steps that measure a mode that is not expected to pay
_MIN_PROBE_COST = 0.02  # as a share of a step, however close the modes seem
_MIN_GAIN = 0.05  # that drafts must promise on a GPU, as the host's times for a mode that is not in use are stale
_COLD_START = 1.5  # a probe's time, as a multiple of that of a step in a mode that is in use
_REST_STEPS = 3  # without planning, after a plan that drafts nothing
_NEGLIGIBLE_SHARE = 0.015  # of a step; if lookups take less, the policy alone decides what to draft

Choices = dict[Group, Choice]


class Load(NamedTuple):
    """The sequences that will decode in a step."""

    groups: Mapping[Group, int]  # how many of each group may be drafted for
    num_seqs: int  # those, and the ones that asked for no speculation


class _Prediction(NamedTuple):
    num_tokens: float
    seconds: float
    masks_are_hidden: bool

    @property
    def seconds_per_token(self) -> float:
        return self.seconds / self.num_tokens


class Planner:
    """Plans each step. It starts from its last plan, and changes one group's choice at a time.

    A mode that is never used is never measured, and would never be found to pay again. So a small share of the time
    goes on probes: single steps in such a mode.
    """

    def __init__(
        self,
        tuner: Tuner,
        allowed_modes: Callable[[Group], Sequence[Mode]],
        max_draft_len: int,
        is_fixed_length: bool,
        overlaps_host: bool,
        is_async: bool,
    ) -> None:
        """`overlaps_host` says whether the device works beside the host, and `is_async` whether steps can overlap."""
        self._tuner = tuner
        self._allowed_modes = allowed_modes
        self._max_draft_len = max_draft_len
        self._max_device_len = tuner.block.num_tokens if tuner.block else max_draft_len
        self._is_fixed_length = is_fixed_length
        self._overlaps_host = overlaps_host
        self._is_async = is_async
        self._choices: Choices = {}
        self._device_lens: dict[Group, int] = {}  # the best length that is known for drafts on the device
        self._last_used: dict[tuple[Group, Mode], int] = {}  # the step's number
        self._num_steps = 0
        self._credit = 0.0  # seconds
        self._steps_to_rest = 0

    def take_rest(self) -> bool:
        """Uses up a step of rest, if one is left. Planning takes time too, so it pauses while nothing is drafted."""
        self._steps_to_rest -= 1
        return self._steps_to_rest >= 0

    def plan(self, load: Load) -> DraftPlan:
        self._num_steps += 1
        choices = {group: self._choices.get(group) or next(self._options(group)) for group in load.groups}
        choices, best = self._leave_host_together(choices, load)
        for group in load.groups:
            predictions = self._predict_options(group, choices, best, load)
            choices[group] = self._cheapest(predictions, load.groups[group] / load.num_seqs)
            best = predictions[choices[group]]
            self._record_drafter_gain(group, choices[group], predictions, load)
            self._last_used[group, choices[group].mode] = self._num_steps
        self._choices |= choices
        self._steps_to_rest = 0 if any(choice.draft_len for choice in choices.values()) else _REST_STEPS
        earned = _MODE_PROBE_SHARE * best.seconds * (1 + self._steps_to_rest)
        self._credit = min(self._credit + earned, best.seconds * len(Mode))
        drafting = {group: each for group, each in self._with_probe(choices, best, load).items() if each.draft_len}
        return DraftPlan(drafting, best.seconds_per_token, best.masks_are_hidden)

    def charge(self, seconds: float) -> None:
        """Takes a cost of a probe that no prediction covers, such as the drafter's prefill, out of the credit."""
        self._credit -= seconds

    def _options(self, group: Group) -> Iterator[Choice]:
        """Yields one choice for each mode that the group may use."""
        for mode in self._allowed_modes(group):
            if mode is Mode.OFF:
                yield NO_DRAFTS
            elif mode is Mode.HOST:
                yield Choice(mode, self._max_draft_len)
            elif self._is_fixed_length:
                yield Choice(mode, self._max_device_len)
            else:
                yield Choice(mode, self._device_lens.get(group, min(2, self._max_device_len)))

    def _leave_host_together(self, choices: Choices, load: Load) -> tuple[Choices, _Prediction]:
        """Moves all groups off the host if that is better, as steps overlap only once the last of them has left."""
        candidates = [choices]
        on_host = [group for group, choice in choices.items() if choice.mode is Mode.HOST]
        if self._is_async and len(on_host) > 1:
            others = [[each for each in self._options(group) if each.mode is not Mode.HOST] for group in on_host]
            candidates += [choices | dict(zip(on_host, each, strict=True)) for each in product(*others)]
        predicted = [(candidate, self._predict(candidate, load)) for candidate in candidates]
        return min(predicted, key=lambda each: each[1].seconds_per_token)

    def _predict_options(
        self, group: Group, choices: Choices, current: _Prediction, load: Load
    ) -> dict[Choice, _Prediction]:
        """Predicts the step with each of one group's choices, while the other groups keep theirs."""
        predictions = {}
        for choice in self._options(group):
            prediction = current if choice == choices[group] else self._predict(choices | {group: choice}, load)
            if choice.mode is Mode.HOST and self._lookups_are_negligible(load.groups[group], prediction):
                return {choice: prediction}
            if choice.mode is Mode.DEVICE and not self._is_fixed_length:
                choice, prediction = self._tune_device_len(group, choice, prediction, choices, load)
            predictions[choice] = prediction
        return predictions

    def _cheapest(self, predictions: Mapping[Choice, _Prediction], share_of_batch: float) -> Choice:
        margin = 1 + _MIN_GAIN * share_of_batch if self._overlaps_host else 1
        priced = {
            choice: prediction.seconds_per_token * (margin if choice.draft_len else 1)
            for choice, prediction in predictions.items()
        }
        return min(priced, key=priced.__getitem__)

    def _record_drafter_gain(
        self, group: Group, chosen: Choice, predictions: Mapping[Choice, _Prediction], load: Load
    ) -> None:
        """Tells the tuner what the drafter saves a sequence. For drafts on the host, the policy does that."""
        if chosen.mode is not Mode.HOST and NO_DRAFTS in predictions:
            prediction = predictions[chosen]
            saved = predictions[NO_DRAFTS].seconds_per_token * prediction.num_tokens - prediction.seconds
            self._tuner.drafter_gain[group].add(saved / load.groups[group])

    def _lookups_are_negligible(self, num_seqs: int, prediction: _Prediction) -> bool:
        lookup_seconds = self._tuner.lookup_cost.seconds(lookup_units(num_seqs, 0))
        return not self._overlaps_host and lookup_seconds < _NEGLIGIBLE_SHARE * prediction.seconds

    def _tune_device_len(
        self, group: Group, choice: Choice, prediction: _Prediction, choices: Choices, load: Load
    ) -> tuple[Choice, _Prediction]:
        """Tries a draft one token longer or one shorter, by turns, and keeps it if it is better."""
        draft_len = choice.draft_len + (1 if self._num_steps % 2 else -1)
        if not 1 <= draft_len <= self._max_device_len:
            return choice, prediction
        other = Choice(Mode.DEVICE, draft_len)
        other_prediction = self._predict(choices | {group: other}, load)
        if other_prediction.seconds_per_token >= prediction.seconds_per_token:
            return choice, prediction
        self._device_lens[group] = draft_len
        return other, other_prediction

    def _with_probe(self, choices: Choices, best: _Prediction, load: Load) -> Choices:
        """Swaps in the mode that has gone unused the longest, if there is credit for the time that this would lose."""
        if self._credit < _MIN_PROBE_COST * best.seconds:
            return choices
        unused = [
            (group, choice)
            for group in choices
            for choice in self._options(group)
            if choice.mode not in (Mode.OFF, choices[group].mode)
        ]
        if not unused:
            return choices
        group, choice = min(unused, key=lambda each: self._last_used.get((each[0], each[1].mode), 0))
        probing = choices | {group: choice._replace(is_probe=True)}
        prediction = self._predict(probing, load)
        lost_seconds = _COLD_START * prediction.seconds - prediction.num_tokens * best.seconds_per_token
        cost = max(lost_seconds, _MIN_PROBE_COST * best.seconds)
        if self._credit < min(cost, best.seconds * len(Mode)):
            return choices
        self._credit -= cost
        self._last_used[group, choice.mode] = self._num_steps
        return probing

    def _device_draft_seconds(self, num_seqs: int, draft_len: int) -> float:
        """The device's time for drafting alone."""
        tuner = self._tuner
        if not draft_len:
            return 0.0
        if tuner.block:
            return tuner.drafter_pass_seconds(num_seqs) + (draft_len - 1) * tuner.draw_cost.seconds(num_seqs)
        first_rows = num_seqs * (1 + draft_len)  # it takes in all that the last step may have accepted
        return tuner.drafter_cost.seconds(first_rows, num_seqs) + (draft_len - 1) * tuner.drafter_pass_seconds(num_seqs)

    def _predict(self, choices: Choices, load: Load) -> _Prediction:
        tuner = self._tuner
        num_tokens = float(load.num_seqs)
        num_draft_tokens = 0.0
        num_masks = 0.0
        host_seconds = 0.0
        drafter_seconds = 0.0  # on the device, while the host goes on
        waited_seconds = 0.0  # on the device, while the host waits for each draft token
        device_rounds = 0
        overlaps = self._is_async
        for group, (mode, max_len, _) in choices.items():
            num_seqs = load.groups[group]
            draft_len = 0.0
            if mode is Mode.HOST:
                stats = tuner.host_stats_of(group)
                draft_len = stats.draft_len.value
                num_tokens += num_seqs * stats.num_accepted.value
                host_seconds += tuner.lookup_cost.seconds(lookup_units(num_seqs, num_seqs * draft_len))
                num_runs = num_seqs * stats.num_drafter_runs.value
                if (num_passes := min(num_runs, stats.num_drafter_passes.value)) > 0:
                    pass_seqs = num_runs / num_passes
                    host_seconds += num_passes * tuner.round_cost.seconds(pass_seqs)
                    waited_seconds += num_passes * tuner.drafter_pass_seconds(pass_seqs)
                num_draws = num_seqs * stats.num_further_draws.value
                if (num_rounds := min(num_draws, stats.num_further_rounds.value)) > 0:
                    host_seconds += num_rounds * tuner.round_cost.seconds(num_draws / num_rounds)
                    waited_seconds += num_rounds * tuner.draw_cost.seconds(num_draws / num_rounds)
                overlaps = False
            elif mode is Mode.DEVICE:
                draft_len = max_len
                num_tokens += num_seqs * tuner.device_stats[group].expected_accepted(max_len)
                host_seconds += max_len * num_seqs * tuner.round_cost.item_seconds
                drafter_seconds += self._device_draft_seconds(num_seqs, max_len) - self._device_draft_seconds(
                    0, max_len
                )
                device_rounds = max(device_rounds, max_len)  # the groups share their rounds, and so their fixed costs
            num_draft_tokens += num_seqs * draft_len
            num_masks += num_seqs * (1 + draft_len) * group.is_constrained

        num_rows = load.num_seqs + num_draft_tokens
        host_seconds += tuner.step_cost.seconds(load.num_seqs + num_tokens)
        host_seconds += device_rounds * tuner.round_cost.seconds(0)
        mask_seconds = tuner.mask_cost.seconds(num_masks)
        device_seconds = tuner.target_cost.seconds(num_rows, load.num_seqs, num_draft_tokens)
        device_seconds += drafter_seconds + self._device_draft_seconds(0, device_rounds)
        if not self._overlaps_host:
            seconds = device_seconds + waited_seconds + host_seconds + mask_seconds
        elif overlaps:
            seconds = max(device_seconds, host_seconds + mask_seconds)
        else:
            seconds = host_seconds + waited_seconds + max(device_seconds, mask_seconds)
        return _Prediction(num_tokens, seconds, self._overlaps_host and mask_seconds < device_seconds)
