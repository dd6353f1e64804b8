"""The routes under /v1/responses."""

from functools import partial

from fastapi import FastAPI, Response

from surefoot.engine.server.config import RESPONSES_PATH
from surefoot.engine.server.errors import ApiError, json_response
from surefoot.engine.server.generation import Generate
from surefoot.engine.server.responses.conversation import items_of, to_stored
from surefoot.engine.server.responses.protocol import ResponsesRequest
from surefoot.engine.server.responses.store import ResponseStore, StoredResponse
from surefoot.engine.server.responses.translate import to_chat
from surefoot.engine.server.responses.writer import ResponsesWriter, echoed_fields
from surefoot.engine.server.service import PreparedRequest, Service


def add_responses_routes(app: FastAPI, service: Service, generate: Generate, store: ResponseStore) -> None:
    @app.post(RESPONSES_PATH)
    async def create_response(body: ResponsesRequest) -> Response:
        service.check_model(body.model)
        return generate(1, partial(_prepare, service, store, body))

    @app.get(RESPONSES_PATH + "/{response_id}")
    async def get_response(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise ApiError(400, "a stored response cannot be streamed; leave stream out", "stream")
        return Response(store.get(response_id, "response_id").body, media_type="application/json")

    @app.delete(RESPONSES_PATH + "/{response_id}")
    async def delete_response(response_id: str) -> Response:
        store.delete(response_id, "response_id")
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _prepare(service: Service, store: ResponseStore, body: ResponsesRequest) -> PreparedRequest:
    items = items_of(body, store)
    chat = to_chat(body, items)
    fields = {"model": service.model_name, **echoed_fields(body)}
    keep = partial(_keep, store, to_stored(items)) if body.store and store.is_on else None
    return service.prepare_translated(chat, partial(ResponsesWriter, fields=fields, keep=keep))


def _keep(store: ResponseStore, input_items: str, response_id: str, response: str) -> None:
    store.put(response_id, StoredResponse(response, input_items))
