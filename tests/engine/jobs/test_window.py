"""The bound on a job's rows in memory."""

import asyncio
import contextlib
import itertools

import pytest

from surefoot.engine.jobs.window import map_concurrently


@pytest.mark.parametrize("in_order", [True, False])
def test_rows_pass_a_slow_one_only_so_far(in_order):
    numbers = itertools.count()

    async def work(index, number):
        for _ in range(2000 if index == 0 else 0):
            await asyncio.sleep(0)
        return number

    async def first_result():
        async with contextlib.aclosing(map_concurrently(work, numbers, 2, in_order)) as results:
            first = await anext(results)
        assert len(asyncio.all_tasks()) == 1
        return first

    assert asyncio.run(first_result()) == (0 if in_order else 1)
    assert next(numbers) == (32 if in_order else 2)
