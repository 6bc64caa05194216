"""Model files for tests. GGUF is written by the `gguf` package, never by tokenlane."""

import json

import gguf

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
# How byte-level BPE spells each byte. In the tiny vocabularies, a byte's id is its value.
BYTES = [chr(byte if byte in _PRINTABLE else 256 + _OTHERS.index(byte)) for byte in range(256)]


def write_gguf(path, values=(), *, architecture="llama", big_endian=False, **tokenizer):
    """`tokenizer` holds the keys under `tokenizer.ggml.`, and `values` any others."""
    order = gguf.GGUFEndian.BIG if big_endian else gguf.GGUFEndian.LITTLE
    writer = gguf.GGUFWriter(path, architecture, endianess=order)
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}
    adders[float] = writer.add_float32
    entries = dict(values) | {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    for key, value in entries.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def tiny_gguf(path, values=(), **changes):
    """Bytes, then `ab` 256, `<s>` 257, `</s>` 258, `<stop>` 259 and `<note>` 260."""
    tokenizer = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*BYTES, "ab", "<s>", "</s>", "<stop>", "<note>"],
        "token_type": [NORMAL] * 257 + [CONTROL] * 3 + [USER_DEFINED],
        "merges": ["a b"],
        "bos_token_id": 257,
        "eos_token_id": 258,
    }
    return write_gguf(path, values, **tokenizer | changes)


def convert_to_gguf(folder, path, pre):
    """A byte-level `tokenizer.json` as llama.cpp's converter would write it."""
    source = json.loads((folder / "tokenizer.json").read_bytes())
    entries = {i: (text, NORMAL) for text, i in source["model"]["vocab"].items()}
    for token in source["added_tokens"]:
        entries[token["id"]] = (token["content"], CONTROL if token["special"] else USER_DEFINED)
    listed = [entries.get(i, (f"[PAD{i}]", UNUSED)) for i in range(max(entries) + 1)]
    return write_gguf(
        path,
        model="gpt2",
        pre=pre,
        tokens=[text for text, _ in listed],
        token_type=[kind for _, kind in listed],
        merges=[m if isinstance(m, str) else " ".join(m) for m in source["model"]["merges"]],
        add_bos_token=False,
    )


def tiny_tokenizer():
    """A `tokenizer.json` of bytes, then `ab` 256, `<s>` 257 and `</s>` 258."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": 257, "content": "<s>", "special": True, **flags},
            {"id": 258, "content": "</s>", "special": True, **flags},
        ],
        "pre_tokenizer": byte_level | {"use_regex": True},
        "decoder": byte_level | {"use_regex": True},
        "model": {
            "type": "BPE",
            "vocab": {text: i for i, text in enumerate([*BYTES, "ab"])},
            "merges": [["a", "b"]],
        },
    }


def as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content, indent=1)).encode()


def write_folder(path, files):
    """`files` maps names to bytes, text or JSON values."""
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(as_bytes(content))
    return path


def tiny_folder(path, files=()):
    return write_folder(path, {"tokenizer.json": tiny_tokenizer(), **dict(files)})


def safetensors(*names):
    header = as_bytes(
        {name: {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} for name in names}
    )
    return len(header).to_bytes(8, "little") + header
