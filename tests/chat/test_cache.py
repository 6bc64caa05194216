"""The cache's bound and its choice of what to forget."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenlane.chat.cache import Cache, SaltedCache


def hits_of_a_round(cache, chats):
    hits = 0
    for chat in chats:
        for key in ((f"{chat} {number}",) for number in range(10)):
            if cache.get(key):
                hits += 1
            else:
                cache.put(key, b"x" * 1000)
    assert cache.bytes <= cache.max_bytes
    return hits


def test_too_many_chats_taking_turns_cost_only_those_that_do_not_fit():
    cache = Cache(1_000_000)  # This has room for 71 chats.
    hits = [hits_of_a_round(cache, range(100)) for _ in range(6)]
    assert min(hits[2:]) > 600


def test_new_chats_take_the_place_of_those_that_ended():
    cache = Cache(1_000_000)
    for _ in range(4):
        hits_of_a_round(cache, range(100))
    hits = [hits_of_a_round(cache, range(50, 110)) for _ in range(5)]
    assert hits[-1] == 600


@given(st.lists(st.none() | st.integers(0, 5), min_size=30, max_size=80))
def test_it_forgets_as_a_list_in_the_order_of_use_would(steps):
    """A step writes a new key, or reads the key of that age."""
    one = Cache(10_000)
    one.put(("000",), b"x")
    cache = Cache(6 * one.bytes)
    written = []
    newest_first = []
    for age in steps:
        if age is None:
            written.append((f"{len(written):03}",))
            cache.put(written[-1], b"x")
            newest_first = [written[-1], *newest_first[:5]]
        elif age < len(newest_first):
            key = newest_first.pop(age)
            assert cache.get(key) if age % 2 else all(cache.get_many([key]))
            newest_first.insert(0, key)
    assert {key for key in written if cache.get(key)} == set(newest_first)


def test_a_key_that_comes_twice_in_a_call_is_made_once():
    cache = SaltedCache(Cache(10_000))
    assert cache.each("kind", "aba", lambda index: [index]) == [[0], [1], [0]]
    assert cache.each("kind", "cb", lambda index: [index]) == [[0], [1]]


def assert_the_count_is_true(cache):
    """A count that has drifted shows in how many new entries the cache then holds."""

    def kept_by(cache):
        keys = [(f"new {number:04}",) for number in range(500)]
        for key in keys:
            cache.put(key, b"x")
        return sum(map(bool, cache.get_many(keys))), cache.bytes

    count, size = kept_by(Cache(cache.max_bytes))
    assert count > 0
    assert kept_by(cache) == (count, size)


class YieldingKey(str):
    """It lets another thread run in the middle of each step of a write."""

    def __hash__(self):
        time.sleep(0)
        return super().__hash__()

    def __sizeof__(self):
        time.sleep(0)
        return super().__sizeof__()


def test_threads_that_write_at_once_keep_the_bound_and_the_count():
    cache = Cache(20_000)

    def write(number):
        cache.put((YieldingKey(number % 300),), b"x" * (number % 700 + 1))
        return cache.bytes

    with ThreadPoolExecutor(8) as threads:
        assert 19_000 < max(threads.map(write, range(2000))) <= 20_000
    assert_the_count_is_true(cache)


def test_a_key_that_grows_in_the_cache_does_not_spoil_the_count():
    cache = Cache(20_000)
    for number in range(100):
        key = f"{number} " + "é" * 100
        size = sys.getsizeof(key)
        cache.put((key,), b"x")
        msgspec.json.encode(key)  # Python now keeps the string's UTF-8 inside it.
        assert sys.getsizeof(key) > size
    assert_the_count_is_true(cache)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_write_can_write():
    cache = Cache(20_000)
    writing = threading.Event()
    forked = threading.Event()

    class WaitingKey(str):
        def __hash__(self):
            writing.set()
            forked.wait(30)
            return super().__hash__()

    writer = threading.Thread(target=cache.put, args=(WaitingKey("parent"), b"x"))
    writer.start()
    assert writing.wait(30)
    if (child := os.fork()) == 0:
        own_writer = threading.Thread(target=cache.put, args=("child", b"x"))
        own_writer.start()
        own_writer.join(10)
        os._exit(cache.get("child") != b"x")
    forked.set()
    writer.join()
    assert os.waitpid(child, 0)[1] == 0
