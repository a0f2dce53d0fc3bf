"""The one cache for values that are built from a key, such as traces and compiled kernels."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

_instances: weakref.WeakValueDictionary[int, "LRUCache[Any]"] = weakref.WeakValueDictionary()


class LRUCache[V]:
    """Evicts the least recently used entry when it is full. The key None is never stored.

    It takes no lock, since a finalizer may call it at any time. Each dictionary operation is
    atomic, and a race at worst builds a value twice.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # Each value is wrapped in a new tuple, so that `id` tells entries with one value apart.
        self._entries: OrderedDict[Hashable, tuple[V]] = OrderedDict()
        self._newest_entry_id = 0
        _instances[id(self)] = self

    def get(self, key: Hashable | None) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        # Reordering hashes the key again, so it is skipped for the newest entry.
        if id(entry) != self._newest_entry_id:
            self._mark_newest(key, entry)
        return entry[0]

    def _mark_newest(self, key: Hashable, entry: tuple[V]) -> None:
        self._newest_entry_id = id(entry)
        with suppress(KeyError):  # Another thread or a finalizer may have evicted it.
            self._entries.move_to_end(key)

    def put(self, key: Hashable | None, value: V) -> V:
        if key is not None:
            self._entries[key] = entry = (value,)
            self._mark_newest(key, entry)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        return value

    def get_or_build(self, key: Hashable | None, build: Callable[[], V]) -> V:
        value = self.get(key)
        return self.put(key, build()) if value is None else value

    def evict_containing(self, part: object) -> None:
        for key in [*self._entries.copy()]:
            if _contains(key, part):
                self._entries.pop(key, None)


def _contains(key: object, part: object) -> bool:
    return key is part or (isinstance(key, tuple) and any(_contains(x, part) for x in key))


def _evict_everywhere(part: object) -> None:
    for reference in _instances.valuerefs():
        if (cache := reference()) is not None:
            cache.evict_containing(part)


def evict_on_deletion(owner: object, part: object) -> None:
    """When `owner` is deleted, evict every entry whose key, a nested tuple, contains `part`."""
    weakref.finalize(owner, _evict_everywhere, part).atexit = False
