"""pydantic's schema generator, corrected so that what fits a schema also validates."""

import json
import math
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonRef

from surefoot.structured.json_schema.python_types import dates, decimals, strings

Schema = dict[str, Any]


class ValidatingSchemas(GenerateJsonSchema):
    """Each method takes pydantic's core schema for one kind of type."""

    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"skipped-discriminator"}

    def generate_inner(self, schema: Any) -> Schema:
        generated = strings.with_format_enforced(super().generate_inner(schema))
        if schema.get("type") == "fraction" and "anyOf" in generated:
            generated["anyOf"] = [strings.with_format_enforced(form) for form in generated["anyOf"]]
        return generated

    def default_schema(self, schema: Any) -> Schema:
        """Leaves out a default such as infinity, which JSON cannot hold."""
        generated = super().default_schema(schema)
        if isinstance(generated.get("default"), float) and not math.isfinite(generated["default"]):
            del generated["default"]
        return generated

    def decimal_schema(self, schema: Any) -> Schema:
        return decimals.decimal_schema(schema)

    def date_schema(self, schema: Any) -> Schema:
        return dates.date_schema(schema)

    def time_schema(self, schema: Any) -> Schema:
        return dates.time_schema(schema)

    def datetime_schema(self, schema: Any) -> Schema:
        return dates.datetime_schema(schema)

    def timedelta_schema(self, schema: Any) -> Schema:
        generated = super().timedelta_schema(schema)
        return dates.duration_schema() if generated.get("format") == "duration" else generated

    def uuid_schema(self, schema: Any) -> Schema:
        return {"type": "string", "format": f"uuid{schema.get('version') or ''}"}

    def url_schema(self, schema: Any) -> Schema:
        return strings.url_schema(schema)

    def multi_host_url_schema(self, schema: Any) -> Schema:
        return strings.url_schema(schema)

    def complex_schema(self, schema: Any) -> Schema:
        return {"type": "string", "pattern": strings.COMPLEX}

    def bytes_schema(self, schema: Any) -> Schema:
        """A length counts bytes, and JSON Schema's counts characters."""
        generated = super().bytes_schema(schema)
        return generated | {"pattern": strings.ASCII} if "maxLength" in generated else generated

    def str_schema(self, schema: Any) -> Schema:
        """Whitespace is stripped before the other rules are checked."""
        generated = super().str_schema(schema)
        is_stripped = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        min_length = generated.get("minLength", self._config.str_min_length)
        max_length = generated.get("maxLength", self._config.str_max_length)
        if min_length:
            generated["minLength"] = min_length
        if max_length is not None:
            generated["maxLength"] = max_length
        if is_stripped and (min_length or "pattern" in generated):
            generated = strings.with_pattern(generated, strings.STRIPPED)
        return strings.with_pattern(generated, strings.ASCII) if schema.get("ascii_only") else generated

    def dict_schema(self, schema: Any) -> Schema:
        """Keys are strings in JSON, whatever they are read as."""
        generated = super().dict_schema(schema)
        if "patternProperties" in generated:
            generated["additionalProperties"] = False
        elif "keys_schema" in schema:
            keys = self._resolved(self.generate_inner(schema["keys_schema"]))
            if (names := _key_names(keys)) is not None:
                generated["propertyNames"] = names
        return generated

    def tagged_union_schema(self, schema: Any) -> Schema:
        """Requires the tag, even if it has a default. A function may read any constant as the tag."""
        generated = super().tagged_union_schema(schema)
        tag = schema["discriminator"]
        if callable(tag):
            return generated | {"oneOf": [self._with_tags_required(branch) for branch in generated["oneOf"]]}
        key = tag if isinstance(tag, str) else tag[-1][0]  # a list has the tag's name and then its alias, as paths
        return generated | {"required": [generated.get("discriminator", {}).get("propertyName", key)]}

    def _with_tags_required(self, branch: Schema) -> Schema:
        properties = self._resolved(branch).get("properties", {})
        tags = [key for key, value in properties.items() if "const" in value and "default" in value]
        return branch | {"required": [*branch.get("required", ()), *tags]} if tags else branch

    def _resolved(self, generated: Schema) -> Schema:
        """What a reference leads to. One whose target is still being generated stays as it is."""
        if "$ref" not in generated:
            return generated
        return self.get_schema_from_definitions(JsonRef(generated["$ref"])) or generated


def _key_names(keys: Schema) -> Schema | None:
    """The schema for the strings that pydantic reads as keys of this schema. None if its own schema says that."""
    if "enum" in keys or "const" in keys:
        values = keys.get("enum") or [keys["const"]]
        return {"enum": [value if isinstance(value, str) else json.dumps(value) for value in values]}
    if "anyOf" in keys:
        return {"anyOf": [_key_names(each) or each for each in keys["anyOf"]]}
    if keys.get("type") == "boolean":
        return {"enum": ["true", "false"]}
    if keys.get("type") not in ("integer", "number"):
        return None
    digits = r"[1-9]\d{0,17}"
    if keys.get("exclusiveMinimum", -1) >= 0 or keys.get("minimum", 0) > 0:
        return {"pattern": f"^{digits}$"}
    sign = "" if keys.get("minimum") == 0 else "-?"
    fraction = r"(\.\d{1,17})?" if keys["type"] == "number" else ""
    return {"pattern": f"^{sign}(0|{digits}){fraction}$"}
