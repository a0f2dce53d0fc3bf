"""`LRUCache`: eviction order, and eviction when the owner of a key is deleted."""

from gpusample.util.cache import LRUCache, evict_on_deletion


class Owner:
    """An object that supports weak references."""


def build_cache(capacity, keys):
    cache = LRUCache(capacity)
    for key in keys:
        cache.put(key, [key])
    return cache


def find_cached_keys(cache, keys):
    return [key for key in keys if cache.get(key) is not None]


def test_full_cache_evicts_only_the_oldest_entry():
    assert find_cached_keys(build_cache(3, "abcd"), "abcd") == ["b", "c", "d"]


def test_get_marks_entry_as_recently_used():
    cache = build_cache(3, "abc")
    cache.get("a")
    cache.put("d", ["d"])
    assert find_cached_keys(cache, "abcd") == ["a", "c", "d"]


def test_put_marks_existing_entry_as_recently_used():
    cache = build_cache(3, "abcad")
    assert find_cached_keys(cache, "abcd") == ["a", "c", "d"]


def test_keys_with_the_same_value_are_ordered_separately():
    cache, value = LRUCache(2), []
    cache.put("a", value)
    cache.put("b", value)
    cache.get("a")
    cache.put("c", value)
    assert find_cached_keys(cache, "abc") == ["a", "c"]


def test_get_or_build_builds_once_except_for_key_none():
    cache = LRUCache(1)
    value = cache.get_or_build("a", list)
    assert cache.get_or_build(None, list) is not cache.get_or_build(None, list)
    assert cache.get_or_build("a", list) is value


def test_deleting_owner_evicts_keys_that_contain_its_part_from_every_cache():
    owner, part = Owner(), object()
    keys = [part, ("fill", (("tables", part),)), ("fill", object())]
    caches = [build_cache(3, keys) for _ in range(2)]
    evict_on_deletion(owner, part)
    assert [find_cached_keys(cache, keys) for cache in caches] == [keys] * 2
    del owner
    assert [find_cached_keys(cache, keys) for cache in caches] == [keys[2:]] * 2
