"""Names responses and their items, and fills in those that a request refers to."""

import json
import secrets
from collections.abc import Sequence
from functools import cache

from pydantic import TypeAdapter

from surefoot.engine.server.errors import ApiError
from surefoot.engine.server.json_encoding import to_json
from surefoot.engine.server.protocol import Json
from surefoot.engine.server.responses.protocol import InputItem, ItemReference, MessageItem, ResponsesRequest
from surefoot.engine.server.responses.store import ResponseStore

_ITEMS: TypeAdapter[list[InputItem]] = TypeAdapter(list[InputItem])
_ID_DIGITS = 32


def new_response_id() -> str:
    """An id that cannot be guessed, as whoever has it can read the response."""
    return f"resp_{secrets.token_hex(_ID_DIGITS // 2)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id. It holds its response's, by which a reference to it is found."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


def items_of(body: ResponsesRequest, store: ResponseStore) -> list[InputItem]:
    """The whole conversation: the previous response's input and output, and then the request's input."""
    items: list[InputItem] = []
    if body.previous_response_id is not None:
        previous = store.get(body.previous_response_id, "previous_response_id")
        items += _ITEMS.validate_python([*json.loads(previous.input_items), *json.loads(previous.body)["output"]])
    if isinstance(body.input, str):
        return [*items, MessageItem(role="user", content=body.input)]
    references = [item.id for item in body.input if isinstance(item, ItemReference)]
    referred_to = _stored_items(references, store)
    return items + [referred_to[item.id] if isinstance(item, ItemReference) else item for item in body.input]


def to_stored(items: Sequence[InputItem]) -> str:
    return to_json([item.model_dump(by_alias=True, exclude_none=True) for item in items])


def _stored_items(ids: Sequence[str], store: ResponseStore) -> dict[str, InputItem]:
    """Looks up output items. An id may come only once, or a small request could ask for a huge conversation."""

    @cache
    def output_of(response_id: str) -> dict[str, Json]:
        return {item["id"]: item for item in json.loads(store.get(response_id, "item_reference").body)["output"]}

    found = {}
    for each in ids:
        if each in found:
            raise ApiError(400, f"input refers to the item {each!r} twice; keep one", "input")
        output = output_of(f"resp_{each.partition('_')[2][:_ID_DIGITS]}")
        if each not in output:
            raise ApiError(404, f"item_reference: no stored item has the id {each[:100]!r}; send the item", "input")
        found[each] = output[each]
    return dict(zip(found, _ITEMS.validate_python(list(found.values())), strict=True))
