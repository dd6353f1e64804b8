"""Runs an extraction over many texts: by stepping an engine, or through an engine's thread."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from contextlib import AbstractContextManager
from typing import Any

from surefoot.engine.core.engine import Engine
from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.core.preparing import wait_or_cancel
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.extract.extractor import Extraction, Extractor, failed
from surefoot.engine.jobs.window import Window, map_concurrently
from surefoot.errors import SurefootError

_END = object()


def extract_by_stepping(
    extractor: Extractor,
    texts: Iterable[object],
    in_order: bool,
    lock_engine: Callable[[], AbstractContextManager[Engine]],
    abort: Callable[[Iterable[SequenceState]], None],
) -> Generator[Extraction[Any]]:
    """Yields a result for each text. Closing the generator aborts the texts that are running.

    The engine is not locked while the caller's code runs, whether in the loop's body or in `texts`.
    """
    with lock_engine() as engine:
        window: Window[Extraction[Any]] = Window(engine.config.max_num_seqs, in_order)
    unread = iter(texts)
    running: dict[SequenceState, int] = {}  # with the index of each one's text
    is_exhausted = False
    try:
        while running or not is_exhausted:
            while window.has_room and not is_exhausted:
                text = next(unread, _END)
                is_exhausted = text is _END
                if not is_exhausted:
                    with lock_engine() as engine:
                        _start(engine, extractor, text, window, running)
            with lock_engine() as engine:
                # The engine's other users also step it, so a sequence may have finished already.
                while running and not any(seq.is_finished for seq in running):
                    engine.step()
            for seq in [seq for seq in running if seq.is_finished]:
                index = running.pop(seq)
                window.finish(index, extractor.from_output(index, seq.request))
            yield from window.take()
    finally:
        abort(running)


def _start(
    engine: Engine,
    extractor: Extractor,
    text: object,
    window: Window[Extraction[Any]],
    running: dict[SequenceState, int],
) -> None:
    index = window.start()
    try:
        request = extractor.process(engine.processor, text)
    except SurefootError as error:
        window.finish(index, failed(index, error))
        return
    running[request.seqs[0]] = index
    engine.enqueue(request)


async def extract_in_thread(
    extractor: Extractor, texts: Iterable[object] | AsyncIterable[object], in_order: bool, engine_thread: EngineThread
) -> AsyncGenerator[Extraction[Any]]:
    """Yields a result for each text. Closing the generator, or cancelling its task, aborts those that are running."""
    processor = engine_thread.engine.processor
    await asyncio.to_thread(extractor.check, processor)

    async def extract_one(index: int, text: object) -> Extraction[Any]:
        try:
            preparing = asyncio.get_running_loop().run_in_executor(None, extractor.process, processor, text)
            request = await wait_or_cancel(preparing)
            with engine_thread.submit([request], is_streamed=False) as stream:
                await anext(stream)
        except SurefootError as error:
            return failed(index, error)
        return extractor.from_output(index, request.seqs[0].request)

    # Twice the engine's slots, so that a slot is filled again without waiting for this thread.
    max_running = 2 * processor.config.max_num_seqs
    async with contextlib.aclosing(map_concurrently(extract_one, texts, max_running, in_order)) as results:
        async for result in results:
            yield result
