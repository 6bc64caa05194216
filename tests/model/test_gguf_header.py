"""Reading a GGUF file: only its metadata, whatever the rest claims, and nothing left behind."""

import gc
import multiprocessing
import struct
import tracemalloc
from collections import Counter

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.model.writers import tiny_gguf, write_folder, write_gguf
from tokenlane import LoadError, Tokenizer
from tokenlane.model.gguf.header import header_bytes

SMALL = {
    "tokens": ["<unk>", "<s>", "</s>", "▁", "a", "b", "ab"],
    "token_type": [2, 3, 3, 1, 1, 1, 1],
    "scores": [0.0, 0.0, 0.0, -1.0, -2.0, -3.0, -1.5],
    "merges": ["a b"],
    "unknown_token_id": 0,
    "add_bos_token": True,
}


def header(kind, body):
    return b"GGUF" + struct.pack("<IQQQ1sI", 3, 0, 1, 1, b"k", kind) + body


def test_tensors_are_never_read(tmp_path):
    metadata, reach = tiny_gguf(tmp_path / "m.gguf").read_bytes(), []

    def read(start, count):
        reach.append(start + count)
        return metadata.ljust(start + count, b"\0")[start:]

    assert header_bytes(read, "m") == metadata
    assert max(reach) <= 2**20
    with (tmp_path / "m.gguf").open("ab") as file:
        file.truncate(50 * 10**9)
    assert Tokenizer.load(tmp_path / "m.gguf").encode("ab") == [256]
    (tmp_path / "m.gguf").unlink()


def test_big_endian_file_and_file_without_a_suffix_load(tmp_path):
    assert Tokenizer.load(tiny_gguf(tmp_path / "blob", big_endian=True)).encode("ab<s>") == [
        256,
        257,
    ]


def test_folder_gives_its_one_model_and_refuses_to_choose_among_several(tmp_path):
    write_folder(tmp_path, {"a-Q8_0-00002-of-00002.gguf": "", "mmproj-a-f16.gguf": ""})
    tiny_gguf(tmp_path / "a-Q8_0-00001-of-00002.gguf")
    tiny_gguf(tmp_path / "a.IQ4_XS.gguf")
    assert Tokenizer.load(tmp_path).encode("ab") == [256]
    tiny_gguf(tmp_path / "b-Q8_0.gguf")
    with pytest.raises(LoadError, match=r"several models .*b-Q8_0\.gguf"):
        Tokenizer.load(tmp_path)


def test_later_part_of_a_split_file_points_to_the_first(tmp_path):
    with pytest.raises(LoadError, match="numbered 00001"):
        Tokenizer.load(write_gguf(tmp_path / "a-00002-of-00002.gguf", {"split.no": 1}))


def test_file_cut_anywhere_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", model="llama", **SMALL)
    sound = path.read_bytes()
    for size in range(len(sound)):
        path.write_bytes(sound[:size])
        with pytest.raises(LoadError, match="cut off"):
            Tokenizer.load(path)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"GGML", "does not start with"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "keys"),
        (header(8, struct.pack("<Q", 2**62)), "MiB of metadata"),
        (header(9, struct.pack("<IQ", 6, 2**30)), "MiB of metadata"),
        (header(9, struct.pack("<IQ", 8, 2**30)), "strings"),
        (header(9, struct.pack("<IQ", 9, 2**40)), "too many arrays"),
        (header(9, struct.pack("<IQ", 9, 1) * 99), "too many arrays"),
        (header(99, b""), "unknown type"),
    ],
)
def test_absurd_claim_is_refused_before_it_costs_memory(tmp_path, start, message):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(start)
        file.truncate(2**32)
    tracemalloc.start()
    try:
        with pytest.raises(LoadError, match=message):
            Tokenizer.load(file.name)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["gpt2", "gemma4", "llama", "t5", "bert"])
@pytest.mark.parametrize("examples", [60, pytest.param(250, marks=pytest.mark.slow)])
def test_corrupt_file_loads_or_gives_a_load_error(tmp_path, kind, examples):
    path = write_gguf(tmp_path / "m.gguf", {"llama.context_length": 8}, model=kind, **SMALL)
    sound = path.read_bytes()
    assert 6 in Tokenizer.load(path).encode("ab") or kind == "bert"
    patches = st.binary(min_size=1, max_size=8) | st.integers(0, 13).map(lambda n: bytes([n]))
    outcomes = Counter()

    @settings(max_examples=examples)
    @given(st.lists(st.tuples(st.integers(0, len(sound) - 1), patches), min_size=1, max_size=2))
    def check(changes):
        content = bytearray(sound)
        for at, patch in changes:
            content[at : at + len(patch)] = patch
        path.write_bytes(content)
        try:
            tok = Tokenizer.load(path)
            assert isinstance(tok.decode(tok.encode("ab <s> é")), str)
            outcomes["loaded"] += content != sound
        except LoadError:
            outcomes["refused"] += 1

    check()
    assert min(outcomes["loaded"], outcomes["refused"]) >= 3, outcomes


def held():
    gc.collect()
    process = psutil.Process()
    semaphores = [area.path for area in process.memory_maps() if "/sem." in area.path]
    return process.num_threads(), process.num_fds(), semaphores


def cycle(path, pipe):
    Tokenizer.load(path).encode("ab " * 500)
    before = held()
    for _ in range(100):
        assert Tokenizer.load(path).encode("ab " * 500)[0] == 256
    pipe.send((before, held()))


@pytest.mark.extended
@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's memory map")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_cycles_of_load_and_release_leave_nothing_behind(tmp_path, method):
    path = tiny_gguf(tmp_path / "m.gguf")
    Tokenizer.load(path).encode("ab " * 500)
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    worker = context.Process(target=cycle, args=(path, theirs))
    worker.start()
    try:
        theirs.close()
        assert ours.poll(120)
        before, after = ours.recv()
    finally:
        worker.kill()
        worker.join()
    assert after == before
