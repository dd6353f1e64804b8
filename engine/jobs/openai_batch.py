"""The job of `surefoot run-batch`: requests in OpenAI's batch format, answered by the server's own routes."""

import contextlib
import json
import sys
import uuid
from collections.abc import AsyncGenerator, Generator, Iterator
from functools import partial
from typing import Any

import httpx2

from surefoot.engine.config import EngineConfig
from surefoot.engine.jobs.identity import model_identity, options_identity
from surefoot.engine.jobs.input_file import InputFile
from surefoot.engine.jobs.json_rows import read_json_rows
from surefoot.engine.jobs.runner import Job, Json, Row, plain_id, run_on_new_loop
from surefoot.engine.jobs.window import map_concurrently
from surefoot.engine.server.config import MESSAGES_PATH, RESPONSES_PATH, ServerConfig
from surefoot.engine.startup.gc_pause import collector_paused
from surefoot.errors import GenerationError
from surefoot.sampling.params import SamplingParams

ROUTES = ("/v1/chat/completions", "/v1/completions", RESPONSES_PATH, MESSAGES_PATH)

# The job bounds the requests itself, so no limit that guards a server against its clients applies.
_SERVER_CONFIG = ServerConfig(
    max_queued_requests=sys.maxsize,
    max_body_bytes=sys.maxsize,
    max_stored_responses=0,
    max_step_seconds=86400,
    client_timeout_seconds=86400,
)
_UNAVAILABLE = 503


class BatchJob(Job):
    """Runs each request through the server's app, with no socket. `defaults` are for what a request leaves out."""

    command = "run-batch"
    id_key = "custom_id"

    def __init__(
        self, source: InputFile, model: str, model_name: str, config: EngineConfig, defaults: SamplingParams
    ) -> None:
        self.source = source
        self._model = model
        self._model_name = model_name
        self._config = config
        self._defaults = defaults

    def settings(self) -> Json:
        return {"model": model_identity(self._model), **options_identity(self._config, self._defaults)}

    def read_rows(self) -> Iterator[Row]:
        for entry in read_json_rows(self.source):
            request = entry.values
            problem = entry.problem or self._problem_with(request)
            content = {name: request.get(name) for name in ("method", "url", "body")}
            yield Row(plain_id(request.get("custom_id")), content, problem and f"{entry.place}: {problem}")

    def run(self, rows: Iterator[Row]) -> Generator[Json]:
        with collector_paused():  # imported late, so that a bad file is reported without waiting for torch
            from surefoot.engine.core.engine_thread import EngineThread
            from surefoot.engine.server.app import make_app
            from surefoot.engine.server.launch import warm_up
            from surefoot.engine.server.metrics import Metrics
            from surefoot.engine.startup.build import start_engine

        engine_thread = EngineThread(partial(start_engine, self._model, self._config))
        try:
            defaults = self._defaults.model_dump(exclude_unset=True)
            warm_up(engine_thread.engine, defaults)
            metrics = Metrics(engine_thread.engine, self._model_name)
            app = make_app(engine_thread, metrics, self._model_name, defaults, _SERVER_CONFIG)
            yield from run_on_new_loop(self._answer_all(app, rows))
        finally:
            engine_thread.close("the job has ended")

    def error_of(self, result: Json) -> str | None:
        error = result.get("error")
        return error and str(error.get("message") if isinstance(error, dict) else error)

    def _problem_with(self, request: Json) -> str | None:
        body = request.get("body")
        if not isinstance(body, dict):
            return 'it has no "body"; write each row as {"custom_id": ..., "method": "POST", "url": ..., "body": {...}}'
        if str(request.get("method", "POST")).upper() != "POST":
            return 'its "method" is not POST; correct it'
        if request.get("url") not in ROUTES:
            return f'its "url" is {str(request.get("url"))[:100]!r}; give one of {", ".join(ROUTES)}'
        if body.get("stream") not in (None, False):
            return 'a batch cannot stream; leave "stream" out'
        if body.get("model") not in (None, "", self._model_name):
            return (
                f"it asks for the model {str(body['model'])[:200]!r}, and this one is {self._model_name!r}; "
                "give that name with --served-model-name"
            )
        return None

    async def _answer_all(self, app: Any, rows: Iterator[Row]) -> AsyncGenerator[Json]:
        transport = httpx2.ASGITransport(app, raise_app_exceptions=False)
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
            results = map_concurrently(partial(_answer, client), rows, 2 * self._config.max_num_seqs, in_order=True)
            async with contextlib.aclosing(results):
                async for result in results:
                    yield result


async def _answer(client: httpx2.AsyncClient, _: int, row: Row) -> Json:
    if row.problem is not None:
        error = {"message": row.problem, "type": "invalid_request_error", "param": None, "code": "invalid_row"}
        return _result(row, 400, {"error": error})
    content = json.dumps(row.content["body"])
    response = await client.post(row.content["url"], content=content, headers={"Content-Type": "application/json"})
    try:
        body = response.json()
    except ValueError:
        return _result(row, 500, {"error": {"message": "the engine failed on this request", "type": "server_error"}})
    if response.status_code == _UNAVAILABLE:  # no fault of the row's, so it must not be written as done
        raise GenerationError(body["error"]["message"])
    return _result(row, response.status_code, body)


def _result(row: Row, status: int, body: Json) -> Json:
    """A line of OpenAI's output. An error is in the body, where OpenAI puts it, and beside it, where vLLM does."""
    error = None if status == httpx2.codes.OK else {"code": None, **body["error"]}
    return {
        "id": f"batch_req_{uuid.uuid4().hex}",
        "custom_id": row.id,
        "response": {"status_code": status, "request_id": f"req_{uuid.uuid4().hex}", "body": body},
        "error": error,
    }
