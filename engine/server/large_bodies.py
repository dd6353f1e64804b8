"""Keeps a large body from holding up the event loop, where FastAPI parses and validates it."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError

from surefoot.engine.server.config import LARGE_BODY_BYTES
from surefoot.engine.server.errors import InvalidBodyError
from surefoot.engine.server.json_decoding import loads_in_pieces
from surefoot.engine.server.pacing import Pacer
from surefoot.engine.server.request_limits import BODY_BYTES_KEY

_VALIDATING_THREAD = ThreadPoolExecutor(1, "surefoot-large-body")


class _LargeRequest(Request):
    """A request whose `json` is the validated model, which FastAPI then takes as it is."""

    def __init__(self, request: Request, body_type: TypeAdapter[Any]) -> None:
        super().__init__(request.scope, request.receive)
        self._body_type = body_type

    async def json(self) -> Any:
        return await asyncio.get_running_loop().run_in_executor(_VALIDATING_THREAD, self._validate, await self.body())

    def _validate(self, body: bytes) -> Any:
        pacer: Pacer = self.app.state.pacer
        try:
            return self._body_type.validate_python(loads_in_pieces(body, pacer.rests()))
        except ValidationError as error:
            problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]
            raise InvalidBodyError(problems) from None


class LargeBodyRoute(APIRoute):
    """A route that validates its argument `body` in a thread, if it is large. Such bodies take turns there.

    The app must have a `Pacer` in `state.pacer`.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        annotation = get_type_hints(self.endpoint, include_extras=True).get("body")
        if annotation is None:
            return handle
        body_type: TypeAdapter[Any] = TypeAdapter(annotation)

        async def handle_any_size(request: Request) -> Response:
            is_large = request.scope[BODY_BYTES_KEY] > LARGE_BODY_BYTES
            return await handle(_LargeRequest(request, body_type) if is_large else request)

        return handle_any_size
