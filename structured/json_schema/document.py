"""A parsed schema and its subschemas, with their JSON pointers and the targets of their references."""

import dataclasses
import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any, Self

import referencing
import referencing.jsonschema
from referencing.exceptions import Unresolvable

from surefoot.errors import GrammarError, one_line
from surefoot.structured.json_schema.discriminator import BASE_KEY, apply_discriminators
from surefoot.structured.json_schema.drafts import (
    DRAFTS,
    declared_draft,
    draft_has_keyword,
    is_before_2019,
    metaschema_error,
    specification_of,
)
from surefoot.structured.json_schema.loose_syntax import drop_null_keywords, loose_syntax_notes
from surefoot.structured.json_schema.pointers import json_pointer
from surefoot.structured.json_schema.sources import MAX_DEPTH, too_deep_error
from surefoot.structured.notes import SchemaNote


class UnenforceableError(GrammarError):
    """A well-formed keyword cannot be enforced. With `strict: false` it is dropped instead."""

    def __init__(self, subschema: "Subschema", keyword: str, reason: str) -> None:
        super().__init__(
            f"the schema's {keyword!r} at {subschema.pointer} cannot be enforced ({reason}); "
            "rewrite it, or set strict to false to go on without it"
        )
        self.subschema = subschema
        self.keyword = keyword
        self.reason = reason


@dataclasses.dataclass(frozen=True, eq=False)
class Subschema:
    """A schema at one location in a document. There is one object for each, so they compare by identity."""

    contents: Any  # a dict or a bool
    pointer: str
    resolver: Any  # for its references
    document: "SchemaDocument"
    draft: str  # an embedded schema may name another draft than the document's
    is_synthetic: bool = False
    _related: dict[object, "Subschema"] = dataclasses.field(default_factory=dict, repr=False)
    """Caches the results of `child`, `synthetic` and `resolve`."""

    def draft_has(self, keyword: str) -> bool:
        return draft_has_keyword(self.draft, keyword)

    def child(self, *steps: str | int) -> "Subschema":
        if steps not in self._related:
            contents = self.contents
            for step in steps:
                contents = contents[step]
            pointer = json_pointer(self.pointer, *steps)
            if not isinstance(contents, dict | bool):  # under another draft's keyword, the metaschema may not see it
                raise GrammarError(f"the schema is broken at {pointer}: it is not a schema; correct it")
            try:
                resolver = self.document.resolver_inside(contents, self.resolver)
            except ValueError as error:  # from joining its id to the base URI
                cause = f"its $id, or an enclosing one, is not a URI ({error})"
                raise GrammarError(f"the schema is broken at {pointer}: {cause}; correct it") from None
            self._related[steps] = self.document.subschema(contents, pointer, resolver, self.draft)
        return self._related[steps]

    def children(self, keyword: str) -> list["Subschema"]:
        """The subschemas in the list under a keyword such as `anyOf`."""
        return [self.child(keyword, index) for index in range(len(self.contents[keyword]))]

    def synthetic(self, contents: Any) -> "Subschema":
        """A schema that the compiler writes to stand for a part of this one. It must have no references."""
        key = json.dumps(contents)
        if key not in self._related:
            self._related[key] = Subschema(
                contents, self.pointer, self.resolver, self.document, self.draft, is_synthetic=True
            )
        return self._related[key]

    def resolve(self, keyword: str) -> "Subschema":
        """The target of this schema's `$ref`, `$dynamicRef` or `$recursiveRef`."""
        if keyword not in self._related:
            self._related[keyword] = self.document.resolve(self, keyword)
        return self._related[keyword]


class SchemaDocument:
    """A whole schema. It creates its `Subschema` objects on demand."""

    def __init__(self, contents: Any, draft: str) -> None:
        self.contents = contents
        self.draft = draft
        self.notes: list[SchemaNote] = []
        """How `parse` read what is not JSON Schema."""
        self._specification = specification_of(draft)
        self._subschemas: dict[object, Subschema] = {}
        self._well_formed: set[int] = set()  # the ids of the references' targets that were checked

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses JSON text and determines its draft. Raises `GrammarError` unless it is a well-formed schema."""
        contents = json.loads(text)
        if len(list(_containers_by_depth(contents))) > MAX_DEPTH:
            raise too_deep_error()
        if isinstance(contents, dict) and re.search("draft-0[0-3]", str(contents.get("$schema", ""))):
            raise GrammarError("the schema is in draft 3 or older, which is not supported; write it in a later draft")
        drop_null_keywords(contents)
        declared = declared_draft(contents)
        candidates = [declared] if declared else list(DRAFTS)
        for draft in candidates:
            if metaschema_error(contents, draft) is None:
                document = cls(contents, draft)
                document.notes += loose_syntax_notes(contents)
                document.notes += apply_discriminators(contents)
                return document
        raise _malformed_error(contents, "#", candidates[0])

    @cached_property
    def root(self) -> Subschema:
        # An empty registry fetches nothing.
        resolver = referencing.Registry().resolver_with_root(self._specification.create_resource(self.contents))
        return self.subschema(self.contents, "#", resolver, self.draft)

    def may_use(self, *keywords: str) -> bool:
        """Whether any of these is a key anywhere in the document. It rules out rare keywords quickly."""
        return not self._all_keys.isdisjoint(keywords)

    @cached_property
    def _all_keys(self) -> set[str]:
        containers = chain.from_iterable(_containers_by_depth(self.contents))
        return set().union(*(container for container in containers if isinstance(container, dict)))

    @cached_property
    def _pointers_by_id(self) -> dict[int, str]:
        """The JSON pointer of every object and array in the document."""
        pointers = {id(self.contents): "#"}
        for container in chain.from_iterable(_containers_by_depth(self.contents)):
            for key, inner in _inner_containers(container):
                pointers[id(inner)] = json_pointer(pointers[id(container)], key)
        return pointers

    def resolver_inside(self, contents: Any, outer_resolver: Any) -> Any:
        """The resolver for a nested schema, whose `$id` may change the base URI."""
        if isinstance(contents, dict) and isinstance(contents.get("$id", contents.get("id")), str):
            return outer_resolver.in_subresource(self._specification.create_resource(contents))
        return outer_resolver

    def subschema(self, contents: Any, pointer: str, resolver: Any, outer_draft: str) -> Subschema:
        """The one `Subschema` for this location. With dynamic references there is one for each dynamic scope."""
        draft = declared_draft(contents) or outer_draft
        dynamic_scope: tuple[str, ...] = ()
        if self.may_use("$dynamicRef", "$recursiveRef"):
            dynamic_scope = tuple(dict.fromkeys(reversed([uri for uri, _ in resolver.dynamic_scope()])))
        key = pointer, id(contents), dynamic_scope, draft
        if key not in self._subschemas:
            self._subschemas[key] = Subschema(contents, pointer, resolver, self, draft)
        return self._subschemas[key]

    def resolve(self, source: Subschema, keyword: str) -> Subschema:
        """Follows a reference, and checks that its target is a well-formed schema."""
        resolved = _look_up(source, keyword)
        pointer = self._pointers_by_id.get(id(resolved.contents), source.contents[keyword])
        pointer = pointer.replace(f"/{BASE_KEY}", "")  # the user knows only the original
        if id(resolved.contents) not in self._well_formed and not self._was_checked(pointer):
            if metaschema_error(resolved.contents, self.draft):
                raise _malformed_error(resolved.contents, pointer, self.draft)
            self._well_formed.add(id(resolved.contents))
        return self.subschema(resolved.contents, pointer, resolved.resolver, source.draft)

    def _was_checked(self, pointer: str) -> bool:
        """Whether this is the root, or is where the draft keeps definitions. The metaschema has looked at those."""
        definitions = "definitions" if is_before_2019(self.draft) else r"(definitions|\$defs)"
        return re.fullmatch(f"#(/{definitions}/[^/]+)*", pointer) is not None


def _look_up(source: Subschema, keyword: str) -> Any:
    reference = source.contents[keyword]
    try:
        if keyword == "$recursiveRef":
            return referencing.jsonschema.lookup_recursive_ref(source.resolver)
        return source.resolver.lookup(reference)
    except (Unresolvable, AttributeError, TypeError, ValueError) as error:
        if type(error) is Unresolvable:  # its subclasses are for a bad pointer or anchor in a known document
            raise UnenforceableError(source, keyword, f"{reference!r} is remote, and is never fetched") from None
        raise GrammarError(
            f"the schema's reference {reference!r} at {source.pointer} points at nothing; correct it"
        ) from None


def _inner_containers(value: Any) -> list[tuple[str | int, Any]]:
    """The objects and arrays directly inside a JSON value, each with its key or index."""
    if not isinstance(value, (dict, list)):
        return []
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return [(key, inner) for key, inner in entries if isinstance(inner, (dict, list))]


def _containers_by_depth(root: Any) -> Iterator[list[Any]]:
    """The root, then the objects and arrays at each depth below it."""
    level = [root]
    while level:
        yield level
        level = [inner for value in level for _, inner in _inner_containers(value)]


def _malformed_error(contents: Any, pointer: str, draft: str) -> GrammarError:
    error = metaschema_error(contents, draft)
    return GrammarError(
        f"the schema is broken at {json_pointer(pointer, *error.absolute_path)}: {one_line(error.message)}; correct it"
    )
