"""Random JSON schemas with extreme bounds, patterns and references."""

COUNTS = [0, 1, 2, 3, 40, 900, 70_000, 10**9, 2**31 - 1, 2**63 - 1, 10**30, -1, 2.5]
NUMBERS = [0, 1, -7, 0.25, 100, 1e-300, 999_999_937, 2**53, 2**63 - 1, -(2**63), 2**64, 3.4e38, 1.7e308, -1.7e308]
ATOMS = ["a", "[a-c]", ".", "[0-9]", "(ab|c)", "é"]


def random_pattern(rng, depth=2):
    inner = rng.choice(ATOMS) if depth == 0 or rng.random() < 0.4 else f"({random_pattern(rng, depth - 1)})"
    count = rng.choice(COUNTS[:9])
    return inner + rng.choice(["", "+", f"{{{count}}}", f"{{1,{count}}}", rng.choice(ATOMS)])


def _subschema(rng, depth):
    def some(values, *keywords):
        return {keyword: rng.choice(values) for keyword in keywords if rng.random() < 0.35}

    def children():
        return [_subschema(rng, depth - 1) for _ in range(rng.randint(1, 3))]

    match rng.randrange(8 if depth else 4):
        case 0:
            pattern = some([f"^{random_pattern(rng)}$"], "pattern")
            return {"type": "string"} | some(COUNTS, "minLength", "maxLength") | pattern
        case 1:
            bounds = some(NUMBERS, "minimum", rng.choice(["maximum", "exclusiveMaximum"]), "multipleOf")
            return {"type": rng.choice(["integer", "number"])} | bounds
        case 2:
            return {"enum": rng.sample([None, True, 1, "a", "b" * 200, [1], {"maxItems": 2**31}], 2)}
        case 3:
            return {"$ref": rng.choice(["#", "#/$defs/a", "#/$defs/b"])}
        case 4 | 5:
            return {"type": "array", "items": children()[0]} | some(COUNTS, "minItems", "maxItems")
        case 6:
            properties = dict(zip(["x", "maxItems", "enum"], children(), strict=False))
            bounds = some(COUNTS, "minProperties", "maxProperties")
            return {"type": "object", "properties": properties, "required": list(properties)} | bounds
        case _:
            return {rng.choice(["anyOf", "allOf", "oneOf"]): children()}


def random_schema(rng):
    return _subschema(rng, 3) | {"$defs": {name: _subschema(rng, 1) for name in "ab"}}
