"""What the watchdog counts as a hang, and the NCCL group's set-up. The GPU is made up, and so is the time."""

import contextlib
import itertools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from surefoot.engine.distributed import group, watchdog
from surefoot.engine.distributed.group import Group
from surefoot.engine.distributed.watchdog import Watchdog

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


def cancelled_after(num_polls):
    """Stands in for the event, so that a poll takes no time."""
    polls = itertools.count()
    return SimpleNamespace(wait=lambda seconds: next(polls) >= num_polls)


@pytest.fixture
def event(monkeypatch):
    """The CUDA event that the watchdog records."""
    event = mock.Mock()
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(watchdog, "use_device", contextlib.nullcontext)
    return event


def test_a_wait_times_out_at_its_limit_and_not_once_it_has_ended():
    dog = Watchdog(CPU, lambda: 0)
    with dog.watching(10):
        assert dog.wait_for_timeout(cancelled_after(9)) is None
        assert dog.wait_for_timeout(cancelled_after(12)) == 10
    assert dog.wait_for_timeout(cancelled_after(100)) is None


def test_a_long_pass_is_no_hang_while_its_collectives_go_on():
    polls = itertools.count()
    dog = Watchdog(CPU, lambda: next(polls) // 8)
    with dog.watching(10):
        assert dog.wait_for_timeout(cancelled_after(100)) is None


@pytest.mark.parametrize(("answer", "timeout"), [(False, 10), (True, None), (RuntimeError("CUDA error"), None)])
def test_on_a_gpu_a_wait_lasts_until_the_queued_work_is_done(event, answer, timeout):
    event.query.side_effect = [answer]  # an idle engine's GPU is asked only once
    dog = Watchdog(GPU, lambda: 0)
    with dog.watching(10):
        event.record.assert_not_called()
    event.record.assert_called_once()
    assert dog.wait_for_timeout(cancelled_after(100)) == timeout


@pytest.mark.parametrize(("rank", "users_value", "expected"), [(0, None, "0"), (0, "1", "1"), (1, None, None)])
def test_torch_is_kept_from_ending_rank_0(monkeypatch, tmp_path, rank, users_value, expected):
    made = []

    class FakeNccl:
        Options = SimpleNamespace

        def __init__(self, store, rank, world_size, options):
            made.append((os.environ.get(ERROR_HANDLING), options._timeout.total_seconds()))

    monkeypatch.delenv(ERROR_HANDLING, raising=False)
    if users_value:
        monkeypatch.setenv(ERROR_HANDLING, users_value)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", FakeNccl, raising=False)
    monkeypatch.setattr(group, "use_device", contextlib.nullcontext)
    monkeypatch.setattr(torch, "zeros", mock.Mock())
    monkeypatch.setattr(Group, "all_reduce", mock.Mock())
    Group(rank, 2, GPU, batch_invariant=False).connect(str(tmp_path))
    [(value, timeout_seconds)] = made
    assert value == expected
    assert timeout_seconds > group.ANSWER_SECONDS
    assert os.environ.get(ERROR_HANDLING) == users_value
