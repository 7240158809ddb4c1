"""The huge bounds that generated schemas hold, such as a `maxItems` of 2**31 - 1, in a form that llguidance takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from voxmesh.errors import InvalidInput

MAX_COUNTED_ITEMS = 10_000  # llguidance spends about 2.5 KB and 8 microseconds on each item up to `maxItems`.
MAX_NUMBER = 2**63 - 1024  # llguidance holds a bound in a double, and converts it to a 64-bit integer.
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
VALUES = ("const", "enum", "default", "examples")
NUMBER_SIGNS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}


@dataclass(frozen=True)
class TokenCapacity:
    """The most that one token can add to a string, and to an array or object."""

    characters: int
    items: int

    @classmethod
    def of(cls, tokens: Sequence[bytes]) -> Self:
        separators = max(token.count(b", ") + token.endswith(b",") for token in tokens)
        return cls(max(map(len, tokens)), max(separators, 1))


class SchemaBounds:
    """Drops the maximums that a reply cannot reach, and refuses the minimums that no reply can.

    A `maxItems` that is too large to count is dropped too, and `max_tokens` is lowered so that it cannot be reached.
    """

    def __init__(self, capacity: TokenCapacity, max_tokens: int, context_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._context_tokens = context_tokens
        self._per_token = {"Length": capacity.characters, "Items": capacity.items, "Properties": capacity.items}

    def apply(self, schema: Any) -> Any:
        """A `$ref` may point anywhere, so whatever is not a literal value is taken for a schema."""
        if isinstance(schema, list):
            return [self.apply(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        bounded: dict[str, Any] = {}
        for keyword, value in schema.items():
            if keyword in NAMED_SCHEMAS and isinstance(value, dict):
                bounded[keyword] = {name: self.apply(subschema) for name, subschema in value.items()}
            elif type(value) not in (int, float):
                bounded[keyword] = value if keyword in VALUES else self.apply(value)
            elif keyword in NUMBER_SIGNS:
                bounded[keyword] = _number_bound(keyword, value)
            elif self._keeps_count(keyword, value):
                bounded[keyword] = value
        return bounded

    def _keeps_count(self, keyword: str, count: float) -> bool:
        side = keyword[:3]
        per_token = self._per_token.get(keyword[3:])
        if per_token is None:
            return True
        if side == "min" and count > (limit := per_token * self._context_tokens):
            raise InvalidInput(f"{keyword} is over the limit of {limit:,}, which is the most that fits the context")
        if side == "max" and count > per_token * self.max_tokens:
            return False
        if keyword == "maxItems" and count > MAX_COUNTED_ITEMS:
            self.max_tokens = (int(count) - 1) // per_token
            return False
        return True


def _number_bound(keyword: str, bound: float) -> float:
    sign = NUMBER_SIGNS[keyword]
    if sign * bound < -MAX_NUMBER:
        raise InvalidInput(f"{keyword} allows no number within the limit of ±{MAX_NUMBER:,}")
    return sign * min(sign * bound, MAX_NUMBER)
