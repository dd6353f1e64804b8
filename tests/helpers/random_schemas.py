"""Random schemas and values over a few keys and constants, so that keywords often collide."""

KEYS = ["a", "b", "ab", "é"]
SCALARS = [None, True, False, 0, 1, 2, 6, -3, 1.5, "", "a", "b", "ab", "é\n"]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
PATTERNS = ["^a", "b$", "^[a-c]*$", r"^\d{2}(-\d)?$", "é|ab", "^(?!a)."]


def value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.3:
        return {key: value(rng, depth - 1) for key in KEYS if rng.random() < 0.4}
    return [value(rng, depth - 1) for _ in range(rng.randint(0, 3))] if kind < 0.55 else rng.choice(SCALARS)


def schema(rng, depth=3, may_recur=False):
    def inner():
        return schema(rng, depth - 1, may_recur=True)

    def beside():
        return schema(rng, depth - 1, may_recur)

    def some(items, most=2):
        return rng.sample(items, rng.randint(1, most))

    if rng.random() < 0.08:
        return rng.choice([True, False, {}, {"$ref": "#"} if may_recur else {}])
    kind = rng.choice(TYPES[:5] if depth > 0 else TYPES[2:])
    keywords = {
        "object": {
            "properties": lambda: {key: inner() for key in some(KEYS, 3)},
            "required": lambda: some(KEYS),
            "additionalProperties": lambda: rng.choice([False, inner()]),
            "patternProperties": lambda: {pattern: inner() for pattern in some(PATTERNS)},
            "propertyNames": lambda: rng.choice(
                [{"maxLength": 1}, {"pattern": rng.choice(PATTERNS)}, {"enum": KEYS[:3]}]
            ),
            "minProperties": lambda: rng.randint(1, 3),
            "maxProperties": lambda: rng.randint(0, 3),
            "dependentRequired": lambda: {rng.choice(KEYS): some(KEYS)},
            "dependentSchemas": lambda: {rng.choice(KEYS): beside()},
            "unevaluatedProperties": inner,
        },
        "array": {
            "items": inner,
            "prefixItems": lambda: [inner() for _ in range(rng.randint(1, 2))],
            "minItems": lambda: rng.randint(1, 3),
            "maxItems": lambda: rng.randint(0, 4),
            "uniqueItems": lambda: True,
            "contains": inner,
            "minContains": lambda: rng.randint(0, 2),
            "maxContains": lambda: rng.randint(0, 2),
            "unevaluatedItems": inner,
        },
        "string": {
            "minLength": lambda: rng.randint(1, 3),
            "maxLength": lambda: rng.randint(0, 4),
            "pattern": lambda: rng.choice(PATTERNS),
            "format": lambda: rng.choice(["date", "ipv4", "email", "uuid"]),
        },
    }.get(kind) or {
        **{
            f"{end}imum": lambda: rng.choice([-3, 0, 1, 1.5, 6, 100])
            for end in ("min", "max", "exclusiveMin", "exclusiveMax")
        },
        "multipleOf": lambda: rng.choice([1, 2, 3, 0.5, 0.1, 17]),
    }
    made = {"type": rng.choice([kind, kind, sorted({kind, rng.choice(TYPES)})])} if rng.random() < 0.75 else {}
    odds = {"properties": 0.7, "items": 0.7, "uniqueItems": 0.5, "required": 0.4, "format": 0.1}
    made |= {keyword: make() for keyword, make in keywords.items() if rng.random() < odds.get(keyword, 0.2)}
    if rng.random() < 0.12:
        made["enum"] = [value(rng, 1) for _ in range(rng.randint(2, 6))]
    for keyword in ("allOf", "anyOf", "oneOf") if depth > 0 else ():
        if rng.random() < 0.12:
            made[keyword] = [beside() for _ in range(rng.randint(1, 3))]
    if depth > 0 and rng.random() < 0.12:
        made["not"] = beside()
    if depth > 0 and rng.random() < 0.1:
        made |= {keyword: beside() for keyword in ["if", *some(["then", "else"])]}
    return made
