"""A cache in which each caller sees only what it has stored."""

from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from typing import TypeVar

from cachetools import TTLCache

from voxmesh.core.limits import check_size
from voxmesh_services.gateway.routing.callers import CALLER

T = TypeVar("T")


class CallerCache(MutableMapping[str, T]):
    """When it is full, the caller that holds the most loses its least recently used entry."""

    def __init__(self, max_bytes: int, kept_seconds: float, count_bytes: Callable[[T], int]) -> None:
        self._max_bytes = max_bytes
        self._count_bytes = count_bytes
        self._by_caller: defaultdict[str, TTLCache[str, T]] = defaultdict(
            lambda: TTLCache(max_bytes, kept_seconds, getsizeof=count_bytes)
        )

    @property
    def _entries(self) -> TTLCache[str, T]:
        return self._by_caller[CALLER.get().name]

    def __setitem__(self, key: str, value: T) -> None:
        check_size("the reply to store", self._count_bytes(value), self._max_bytes, "bytes")
        self._entries[key] = value
        caches = self._by_caller.values()
        while sum(cache.currsize for cache in caches) > self._max_bytes:
            max(caches, key=lambda cache: cache.currsize).popitem()

    def __getitem__(self, key: str) -> T:
        return self._entries[key]

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
