"""A data set gives the same rows in every format, and however its file was saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import tarfile
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.datasets.data_sets import TWO_WORKERS, as_lines, encode, read_lines, row, run_job
from tests.support import load, tricky_text
from tokenlane import InvalidInput, Renderer
from tokenlane.datasets import inputs, outputs, readers
from tokenlane.datasets.inputs import open_input

TEXTS = ['An owl, "grey"; 🦉', "two\r\nlines\tand a tab", "007", "NA", " é "] * 8
RECORDS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
PACKERS = {
    "gz": (gzip.compress, gzip.decompress),
    "bz2": (bz2.compress, bz2.decompress),
    "xz": (lzma.compress, lzma.decompress),
    "zst": (
        lambda data: pa.compress(data, "zstd", asbytes=True),
        lambda data: pa.CompressedInputStream(io.BytesIO(data), "zstd").read(),
    ),
}


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(inputs, "BATCH_CHARS", 200)
    monkeypatch.setattr(outputs, "_GROUP_BYTES", 300)


def expected(records=RECORDS):
    return [row(load("smollm2").encode(each["text"]), id=each["id"]) for each in records]


def plain(*texts):
    return [row(load("smollm2").encode(text)) for text in texts]


def as_csv(records, **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue()


def as_parquet(records):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), file, row_group_size=7)
    return file.getvalue()


WRITERS = {
    "in.jsonl": as_lines,
    "lines.json": as_lines,
    "in.json": json.dumps,
    "array.jsonl": json.dumps,
    "no-suffix": lambda records: json.dumps(records, indent=2),
    "spread.json": lambda records: "\n".join(json.dumps(each, indent=1) for each in records),
    "in.CSV": as_csv,
    "in.tsv": lambda records: as_csv(records, delimiter="\t"),
    "semicolons.csv": lambda records: "sep=;\r\n" + as_csv(records, delimiter=";"),
    "titled.csv": lambda records: "Owls,\r\n,\r\n" + as_csv(records) + ",\r\n\r\n",
    "capitals.csv": lambda records: as_csv(records).replace("id,text", "ID, Text ", 1),
    "in.parquet": as_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(tmp_path, name):
    assert encode(tmp_path / name, WRITERS[name](RECORDS)) == expected()


def test_a_typed_table_loses_its_spaces_and_an_empty_cell_is_pointed_out(tmp_path):
    warnings = []
    typed = 'size, words\n1e3, "An owl, grey"\nNA,\n'
    assert encode(tmp_path / "in.csv", typed, warnings=warnings) == plain("An owl, grey", "")
    assert warnings[1:] == ["Line 3: Its text is empty."]


@pytest.mark.extended
@settings(max_examples=40)
@given(st.lists(tricky_text("\r", "\u2028", "\\"), min_size=1, max_size=4))
def test_any_text_comes_through_every_format(tmp_path_factory, texts):
    records = [{"id": "a", "text": text} for text in texts]
    folder = tmp_path_factory.mktemp("formats")
    for name in ("in.json", "in.CSV", "in.tsv", "in.parquet"):
        assert encode(folder / name, WRITERS[name](records)) == expected(records)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.tsv"])
def test_a_byte_order_mark_tells_the_encoding(tmp_path, name, encoding):
    assert encode(tmp_path / name, WRITERS[name](RECORDS).encode(encoding)) == expected()


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_are_read_and_written(tmp_path, suffix):
    pack, unpack = PACKERS[suffix]
    target = tmp_path / f"out.jsonl.{suffix}"
    for name in ("in.jsonl", "in.CSV"):
        source = tmp_path / f"{name}.{suffix}"
        packed = pack(WRITERS[name](RECORDS).encode())
        source.write_bytes(packed)
        run_job([source], "--output", target)
        assert read_lines(unpack(target.read_bytes())) == expected()
        with pytest.raises(InvalidInput, match="cannot be read"):
            encode(source, packed[:-9])
    with pytest.raises(InvalidInput, match=f"end its name in .{suffix}"):
        encode(tmp_path / "unnamed.jsonl", packed)


def test_parquet_output_has_the_rows_of_json_lines(tmp_path):
    def written(records):
        (tmp_path / "in.jsonl").write_text(as_lines(records))
        run_job([tmp_path / "in.jsonl"], "--output", tmp_path / "out.parquet")
        return pq.ParquetFile(tmp_path / "out.parquet")

    numbered = [each | {"id": int(each["id"])} for each in RECORDS]
    for records in (RECORDS, numbered):
        assert written(records).read().to_pylist() == expected(records)
    assert written(RECORDS).num_row_groups > 1
    assert written([]).schema_arrow.names == ["count", "tokens"]
    with pytest.raises(InvalidInput, match="has the id '0'"):
        written(numbered + RECORDS)
    with pytest.raises(InvalidInput, match="has 'id'"):
        written(TEXTS + RECORDS)
    with pytest.raises(InvalidInput, match="compresses itself"):
        run_job([tmp_path / "in.jsonl"], "--output", tmp_path / "out.parquet.gz")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.parquet"]


def test_chats_and_tools_come_through_tables(tmp_path):
    def tool(parameter):
        parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
        return {"type": "function", "function": {"name": "find", "parameters": parameters}}

    chat = [{"role": "user", "content": "Hi", "name": "Al"}, {"role": "user", "content": "Ho"}]
    template = "{{ tools | tojson }}{{ messages | tojson }}"
    records = [{"messages": chat, "tools": [tool(p)], "chat_template": template} for p in "ab"]
    renderer = Renderer(load("smollm2"), chat_template=template)
    rows = [row(renderer.render(chat, tools=each["tools"]).ids) for each in records]
    assert encode(tmp_path / "structs.parquet", as_parquet(records)) == rows
    as_text = [
        each | {name: json.dumps(each[name]) for name in ("messages", "tools")} for each in records
    ]
    assert encode(tmp_path / "texts.parquet", as_parquet(as_text)) == rows
    assert encode(tmp_path / "in.csv", as_csv(as_text)) == rows


def test_one_chat_spread_over_lines_is_one_record(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    rows = [row(Renderer(load("smollm2")).render(chat).ids)]
    assert encode(tmp_path / "in.json", json.dumps(chat, indent=2)) == rows
    assert encode(tmp_path / "in.json", as_lines([chat, chat])) == rows * 2


@pytest.mark.parametrize("name", ["in.CSV", "in.parquet"])
def test_the_one_text_column_is_used_and_two_need_a_choice(tmp_path, name):
    warnings = []
    one = WRITERS[name]([{"label": 1, "Review": "Good"}, {"label": 0, "Review": "Bad"}])
    assert encode(tmp_path / name, one, warnings=warnings) == plain("Good", "Bad")
    assert warnings == ["The text is taken from the column 'Review'."]
    two = WRITERS[name]([{"title": "Owls", "Review": "Good"}])
    assert encode(tmp_path / name, two, "--field", "review") == plain("Good")
    with pytest.raises(InvalidInput, match=r"Name one of \['title', 'Review'\] with --field"):
        encode(tmp_path / name, two)
    with pytest.raises(InvalidInput, match="no column 'other'"):
        encode(tmp_path / name, two, "--field", "other")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", 'text\n"a\nb"\nc, d\n', "Line 4: It has 2 cells, but the header has 1"),
        ("in.csv", 'text\na\n"b\nc\n', "Line 3: Its quotes do not pair up"),
        ("in.csv", b"text\ncaf\xe9\n", "Line 2: It is not UTF-8"),
        ("in.csv", "text,text\na,b\n", "several columns named 'text'"),
        ("in.csv", "messages\n[{\n", "Line 2: Its 'messages' is not valid JSON"),
        ("in.json", '[{"text": "a"}, {"text": null}]', "Record 2: Its 'text' is null"),
        ("in.json", '[{"text": "a"}, {"text": "b', "Record 2 is not valid JSON"),
        ("in.json", r'["cut \ud83e"]', "Record 1: .* half of a surrogate pair"),
        ("in.json", "[" * 2000, "nested over 256 deep"),
        ("in.parquet", "text\na\n", "not a valid Parquet file"),
        ("in.jsonl", as_parquet(RECORDS), "It is a Parquet file"),
        # These two are valid UTF-8, so only their first bytes show that they are not the data.
        ("in.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("in.tar", tarfile.TarInfo("a").tobuf(), "tar archive"),
        ("in.xlsx", b"PK\3\4\x14\0", "workbook"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place(tmp_path, name, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        encode(tmp_path / name, content)


@pytest.mark.parametrize(("name", "package"), [("in.json", "ijson"), ("in.parquet", "pyarrow")])
def test_a_missing_reader_names_the_extra(tmp_path, monkeypatch, name, package):
    content = WRITERS[name](RECORDS)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InvalidInput, match=f"needs {package}. Install tokenlane's extra"):
        encode(tmp_path / name, content)


def test_a_folder_is_read_in_order_without_what_describes_it(tmp_path):
    folder = tmp_path / "set"
    (folder / "b").mkdir(parents=True)
    (folder / "a.csv").write_text("text\none\n")
    (folder / "b/part.jsonl.gz").write_bytes(gzip.compress(b'"two"\n'))
    (folder / "c.txt").write_text("three")
    for name in ("README.txt", "dataset_info.json", ".hidden.txt", "load.py"):
        (folder / name).write_text("no")
    warnings = []
    run_job([folder], "--output", tmp_path / "out", warnings=warnings)
    assert len(warnings) == 1
    assert "load.py" in warnings[0]
    assert read_lines((tmp_path / "out").read_bytes()) == plain("one", "two", "three")
    run_job([folder / "*.csv", folder / "c.txt"], "--output", tmp_path / "out")
    assert read_lines((tmp_path / "out").read_bytes()) == plain("one", "three")
    (folder / "c.txt").write_bytes(b"fine\n\xff")
    with pytest.raises(InvalidInput, match=r"c\.txt, line 2: It is not UTF-8"):
        run_job([folder], "--output", tmp_path / "out")


def test_bad_records_go_to_a_side_file_with_their_reasons(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'"one"\n{"text": \n\n"caf\xe9"\n"two"\n' * 20)
    (tmp_path / "b.csv").write_text('text\nx,y\nthree\n"open\nlost\n')
    inputs = [tmp_path / "a.jsonl", tmp_path / "b.csv"]
    flags = ["--output", tmp_path / "out", "--bad-records", tmp_path / "bad", *TWO_WORKERS]
    run_job(inputs, *flags, warnings=(warnings := []))
    assert warnings[0].startswith("Bad records are left out: 42.")
    assert read_lines((tmp_path / "out").read_bytes()) == plain(*["one", "two"] * 20, "three")
    bad = read_lines((tmp_path / "bad").read_bytes())
    assert len(bad) == 42
    assert [(each["line"], each["content"]) for each in bad[:2] + bad[-2:]] == [
        (2, '{"text": '),
        (4, '"caf\udce9"'),
        (2, "x,y\n"),
        (4, '"open\nlost\n'),
    ]
    assert (bad[1]["file"], bad[1]["reason"][:15]) == (str(inputs[0]), "It is not UTF-8")


def test_a_json_array_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_HEAD_CHARS", 100)
    path = tmp_path / "in.json"
    path.write_text(json.dumps([{"text": "An owl. " * 2500}] * 200))
    encode(tmp_path / "warm.json", '["a"]')
    tracemalloc.start()
    with open_input(path) as file:
        count = sum(
            len(batch.records) for batch in readers.read_batches(file, path, None, None, print)
        )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 200
    assert peak < path.stat().st_size / 4
