"""Random schemas and values over a few keys and constants, so that keywords often collide."""

KEYS = ["a", "b", "ab", "é"]
SCALARS = [None, True, False, 0, 1, 2, 6, -3, 1.5, "", "a", "b", "ab", "é\n"]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
PATTERNS = ["^a", "b$", "^[a-c]*$", r"^\d{2}(-\d)?$", "é|ab", "^(?!a)."]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
KEYWORD_CHANCES = {"properties": 0.7, "items": 0.7, "uniqueItems": 0.5, "required": 0.4, "format": 0.1}
DEFAULT_KEYWORD_CHANCE = 0.2


def value(rng, depth=2):
    draw = rng.random() if depth else 1
    if draw < 0.3:
        return {key: value(rng, depth - 1) for key in KEYS if rng.random() < 0.4}
    if draw < 0.55:
        return [value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return rng.choice(SCALARS)


def schema(rng, depth=3, may_recur=False):
    """A random schema. `may_recur` allows a reference to the root, which is safe only inside an array or an object."""

    def for_child():
        return schema(rng, depth - 1, may_recur=True)

    def for_same_value():
        return schema(rng, depth - 1, may_recur)

    if rng.random() < 0.08:
        return rng.choice([True, False, {}, {"$ref": "#"} if may_recur else {}])
    json_type = rng.choice(TYPES[:5] if depth > 0 else TYPES[2:])
    result = {}
    if rng.random() < 0.75:
        result["type"] = rng.choice([json_type, json_type, sorted({json_type, rng.choice(TYPES)})])
    for keyword, make_argument in _argument_makers(rng, json_type, for_child, for_same_value).items():
        if rng.random() < KEYWORD_CHANCES.get(keyword, DEFAULT_KEYWORD_CHANCE):
            result[keyword] = make_argument()
    if rng.random() < 0.12:
        result["enum"] = [value(rng, 1) for _ in range(rng.randint(2, 6))]
    if depth <= 0:
        return result

    for keyword in ("allOf", "anyOf", "oneOf"):
        if rng.random() < 0.12:
            result[keyword] = [for_same_value() for _ in range(rng.randint(1, 3))]
    if rng.random() < 0.12:
        result["not"] = for_same_value()
    if rng.random() < 0.1:
        result |= {keyword: for_same_value() for keyword in ["if", *_some(rng, ["then", "else"])]}
    return result


def _some(rng, items, max_count=2):
    return rng.sample(items, rng.randint(1, max_count))


def _argument_makers(rng, json_type, for_child, for_same_value):
    """For each keyword that suits the type, a function that draws its argument."""
    if json_type == "object":
        return {
            "properties": lambda: {key: for_child() for key in _some(rng, KEYS, 3)},
            "required": lambda: _some(rng, KEYS),
            "additionalProperties": lambda: rng.choice([False, for_child()]),
            "patternProperties": lambda: {pattern: for_child() for pattern in _some(rng, PATTERNS)},
            "propertyNames": lambda: rng.choice(
                [{"maxLength": 1}, {"pattern": rng.choice(PATTERNS)}, {"enum": KEYS[:3]}]
            ),
            "minProperties": lambda: rng.randint(1, 3),
            "maxProperties": lambda: rng.randint(0, 3),
            "dependentRequired": lambda: {rng.choice(KEYS): _some(rng, KEYS)},
            "dependentSchemas": lambda: {rng.choice(KEYS): for_same_value()},
            "unevaluatedProperties": for_child,
        }
    if json_type == "array":
        return {
            "items": for_child,
            "prefixItems": lambda: [for_child() for _ in range(rng.randint(1, 2))],
            "minItems": lambda: rng.randint(1, 3),
            "maxItems": lambda: rng.randint(0, 4),
            "uniqueItems": lambda: True,
            "contains": for_child,
            "minContains": lambda: rng.randint(0, 2),
            "maxContains": lambda: rng.randint(0, 2),
            "unevaluatedItems": for_child,
        }
    if json_type == "string":
        return {
            "minLength": lambda: rng.randint(1, 3),
            "maxLength": lambda: rng.randint(0, 4),
            "pattern": lambda: rng.choice(PATTERNS),
            "format": lambda: rng.choice(["date", "ipv4", "email", "uuid"]),
        }
    return {
        **dict.fromkeys(BOUNDS, lambda: rng.choice([-3, 0, 1, 1.5, 6, 100])),
        "multipleOf": lambda: rng.choice([1, 2, 3, 0.5, 0.1, 17]),
    }
