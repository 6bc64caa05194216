"""Folders with a tokenizer.json: what the configs add, and what a damaged file does."""

import copy
import os

import pytest

from tests.model.writers import as_bytes, tiny_folder, tiny_tokenizer, write_folder
from tests.support import folder
from tokenlane import LoadError, Renderer, Tokenizer, inspect_model
from tokenlane.model.load import load_model

CHAT = [{"role": "user", "content": "Hi"}]

NAMES = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [257], "tokens": ["<s>"]}},
}


def configured(path, **config):
    return Tokenizer.load(tiny_folder(path, {"tokenizer_config.json": NAMES | config}))


def test_file_brings_the_configs_beside_it(tmp_path, monkeypatch):
    configured(tmp_path, add_bos_token=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in (tmp_path / "tokenizer.json", "tokenizer.json", ".", "~"):
        assert Tokenizer.load(source).encode("ab") == [257, 256]


@pytest.mark.parametrize(
    ("post_processor", "config", "ids"),
    [
        (None, {}, [256]),
        (None, {"add_bos_token": True, "add_eos_token": True}, [257, 256, 258]),
        (ADDS_BOS, {}, [257, 256]),
        (ADDS_BOS, {"add_bos_token": True}, [257, 256]),
        (ADDS_BOS, {"add_bos_token": False}, [256]),
        (ADDS_BOS, {"add_bos_token": None}, [257, 256]),
    ],
)
def test_config_decides_bos_and_eos_where_it_speaks(tmp_path, post_processor, config, ids):
    tokenizer = tiny_tokenizer() | {"post_processor": post_processor}
    write_folder(tmp_path, {"tokenizer.json": tokenizer, "tokenizer_config.json": NAMES | config})
    assert Tokenizer.load(tmp_path).encode("ab") == ids


def test_config_adds_and_renames_tokens(tmp_path):
    listed = {"257": {"content": "<go>", "special": True}, "300": {"content": "<far>"}}
    tok = configured(
        tmp_path, bos_token=None, added_tokens_decoder=listed, additional_special_tokens=["<new>"]
    )
    assert tok.encode("<go><far><new>") == [257, 300, 301]
    assert tok.decode([257, 300, 301], skip_special_tokens=True) == "<far>"


def test_end_ids_join_the_tokenizers_and_the_generation_configs(tmp_path):
    write_folder(tmp_path, {"config.json": {"text_config": {"eos_token_id": 5}}})
    assert configured(tmp_path).end_ids == {5, 258}
    as_gemma_4 = {"eos_token_id": [5, 6], "text_config": {"eos_token_id": 5}}
    write_folder(tmp_path, {"config.json": as_gemma_4})
    assert configured(tmp_path).end_ids == {5, 6, 258}
    write_folder(tmp_path, {"generation_config.json": {"eos_token_id": [6, 7]}})
    assert configured(tmp_path).end_ids == {6, 7, 258}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("config", "stated", "length"),
    [
        ({"n_positions": 1024}, 99, 1024),
        ({"max_position_embeddings": 514}, 512, 512),
        ({"text_config": {"max_position_embeddings": 64}}, None, 64),
        ({"max_position_embeddings": 512, "rope_scaling": YARN}, None, 2048),
        ({}, 77, 77),
        ({}, int(1e30), None),
    ],
)
def test_context_length(tmp_path, config, stated, length):
    files = {"config.json": config, "tokenizer_config.json": {"model_max_length": stated}}
    assert inspect_model(tiny_folder(tmp_path, files)).context_length == length


def test_template_is_found_in_each_place_and_the_newer_place_wins(tmp_path):
    named = [{"name": "default", "template": "1"}, {"name": "rag", "template": "R"}]
    for file, content, expected in [
        ("tokenizer_config.json", {"chat_template": "0"}, {"default": "0"}),
        ("tokenizer_config.json", {"chat_template": named}, {"default": "1", "rag": "R"}),
        ("processor_config.json", {"chat_template": "2"}, {"default": "2", "rag": "R"}),
        ("chat_template.json", {"chat_template": "3"}, {"default": "3", "rag": "R"}),
        ("chat_template.jinja", "", {"default": "3", "rag": "R"}),
        ("chat_template.jinja", "4", {"default": "4", "rag": "R"}),
        ("additional_chat_templates/rag.jinja", "5", {"default": "4", "rag": "5"}),
    ]:
        source = str(tiny_folder(tmp_path, {file: content}))
        assert load_model(source).info.chat_templates == expected


def test_processor_settings_are_merged(tmp_path):
    files = {
        "preprocessor_config.json": {"size": 1, "patch_size": 14},
        "processor_config.json": {"image_seq_len": 64, "image_processor": {"size": 2}},
    }
    merged = load_model(str(tiny_folder(tmp_path, files))).info.processor_config
    assert (merged["size"], merged["patch_size"], merged["image_seq_len"]) == (2, 14, 64)
    assert load_model(str(folder("smolvlm"))).info.processor_config["image_seq_len"] == 64


def test_bom_and_crlf_change_nothing(tmp_path):
    files = {
        "tokenizer.json": tiny_tokenizer(),
        "tokenizer_config.json": NAMES,
        "chat_template.jinja": "{{ 1 }}\n{{ 2 }}\n",
    }
    plain = load_model(str(write_folder(tmp_path, files)))
    saved = {k: b"\xef\xbb\xbf" + as_bytes(v).replace(b"\n", b"\r\n") for k, v in files.items()}
    assert load_model(str(write_folder(tmp_path, saved))).info == plain.info
    assert Tokenizer.load(tmp_path).encode("ab</s>") == [256, 258]


def test_old_file_without_the_newer_fields_loads(tmp_path):
    old = tiny_tokenizer() | {"added_tokens": [{"id": 257, "content": "<s>"}]}
    old["model"]["merges"] = ["a b"]
    del old["version"], old["model"]["type"], old["pre_tokenizer"]["use_regex"]
    tok = Tokenizer.load(write_folder(tmp_path, {"tokenizer.json": old}))
    assert tok.encode("<s>ab") == [257, 256]


@pytest.mark.parametrize(
    "file", ["tokenizer.json", "tokenizer.model", "vocab.txt", "model.gguf", "config.json"]
)
def test_lfs_pointer_says_so(tmp_path, file):
    write = tiny_folder if file == "config.json" else write_folder
    with pytest.raises(LoadError, match="git lfs pull"):
        Tokenizer.load(write(tmp_path, {file: LFS_POINTER}))


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "config.json"])
@pytest.mark.parametrize(
    "content",
    [b"", b'{"a": ', b"[]", b"[" * 100_000, b'{"\xff": 1}', "{}".encode("utf-16")[:-1], b"<html>"],
    ids=["empty", "cut", "list", "deep", "latin-1", "cut-utf-16", "html"],
)
def test_file_that_is_no_json_object_is_named(tmp_path, file, content):
    with pytest.raises(LoadError, match=file):
        Tokenizer.load(tiny_folder(tmp_path, {file: content}))


def test_what_is_no_model_is_refused(tmp_path):
    with pytest.raises(LoadError, match=r"has no tokenizer\.json"):
        Tokenizer.load(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(LoadError, match="not a regular file"):
        Tokenizer.load(tmp_path / "pipe")
    with (tmp_path / "huge.json").open("wb") as weights:
        weights.truncate(2**32)
    with pytest.raises(LoadError, match="too large"):
        Tokenizer.load(tmp_path / "huge.json")


@pytest.mark.parametrize(
    "model",
    [
        {"type": "BPE", "vocab": {"a": 0}, "merges": [], "unk_token": "?"},
        {"type": "Unigram", "vocab": [["a", 0.0]], "unk_id": None},
    ],
)
def test_model_that_would_fail_on_an_unknown_character_is_refused(tmp_path, model):
    with pytest.raises(LoadError, match="unk_"):
        Tokenizer.load(write_folder(tmp_path, {"tokenizer.json": {"model": model}}))


def damaged(value):
    """Copies of a JSON value, each with one part missing or replaced."""
    yield from (None, True, -1, 2**70, "x", "\ud83e", [], [[]], {}, {"x": 1})
    keys = list(value)[:9] if isinstance(value, dict) else ()
    for key in range(len(value)) if isinstance(value, list) else keys:
        shorter = copy.copy(value)
        del shorter[key]
        yield shorter
        for part in damaged(value[key]):
            changed = copy.copy(value)
            changed[key] = part
            yield changed


SOUND_FILES = {
    "tokenizer.json": tiny_tokenizer()
    | {
        "post_processor": ADDS_BOS,
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}]},
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    },
    "tokenizer_config.json": NAMES
    | {
        "add_bos_token": True,
        "added_tokens_decoder": {"259": {"content": "<x>", "special": True}},
        "extra_special_tokens": ["<y>"],
        "chat_template": [{"name": "default", "template": "T"}],
        "model_max_length": 8,
    },
    "config.json": {
        "eos_token_id": [1],
        "text_config": {"vocab_size": 300, "max_position_embeddings": 8, "rope_scaling": YARN},
    },
    "processor_config.json": {"image_processor": {"size": 1}},
}


@pytest.mark.extended
@pytest.mark.parametrize("file", SOUND_FILES)
def test_any_damaged_field_loads_or_gives_a_load_error(tmp_path, file):
    write_folder(tmp_path, SOUND_FILES)
    outcomes = set()
    for content in damaged(SOUND_FILES[file]):
        try:
            tok = Tokenizer.load(write_folder(tmp_path, {file: as_bytes([content])[1:-1]}))
            ids = tok.encode("ab <s>b" * 20, max_length=9)
            assert isinstance(tok.decode(ids), str)
            outcomes.add("loaded")
        except LoadError:
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}


def test_a_byte_order_mark_inside_a_configs_template_is_dropped(tmp_path):
    tiny_folder(tmp_path, {"tokenizer_config.json": {"chat_template": "\ufeffT"}})
    assert Renderer(Tokenizer.load(tmp_path)).render(CHAT).text == "T"


def test_a_template_in_utf_16_is_read(tmp_path):
    tiny_folder(tmp_path, {"chat_template.jinja": "é\r\nT".encode("utf-16")})
    assert Renderer(Tokenizer.load(tmp_path)).render(CHAT).text == "é\nT"


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("model.safetensors", b"\x08\0\0\0\0\0\0\0{}", "model weights"),
        ("tokenizer_config.json", {}, "a config"),
        ("chat_template.jinja", "{{ x }}", "a chat template"),
        ("model.zip", b"PK\3\4", "an archive"),
        ("tokenizer.model.v9", b"\n", "of an unknown version"),
        ("rwkv_vocab_v20230424.txt", "1 'a' 1", "an RWKV vocabulary"),
        ("tokenizer.json", {"config": {"default_vocab_size": 9}}, "Rename it to tekken.json"),
        ("ranks.txt", "IQ== 0\n", "a tiktoken rank file"),
    ],
)
def test_a_file_that_is_not_read_is_called_by_its_kind(tmp_path, name, content, kind):
    with pytest.raises(LoadError, match=kind):
        Tokenizer.load(write_folder(tmp_path, {name: content}) / name)


def test_a_folder_names_the_vocabulary_that_is_not_read(tmp_path):
    with pytest.raises(LoadError, match=r"qwen\.tiktoken, a tiktoken rank file"):
        Tokenizer.load(write_folder(tmp_path, {"qwen.tiktoken": "IQ== 0\n"}))


def test_json_in_utf_16_is_read(tmp_path):
    clean = tiny_folder(tmp_path / "clean", {"generation_config.json": {"eos_token_id": [2, 7]}})
    files = {file.name: file.read_text().encode("utf-16") for file in clean.iterdir()}
    saved = Tokenizer.load(write_folder(tmp_path / "saved", files))
    assert (saved.encode("é a"), saved.end_ids) == (Tokenizer.load(clean).encode("é a"), {2, 7})


def test_an_end_id_that_is_no_number_is_refused(tmp_path):
    with pytest.raises(LoadError, match=r"eos_token_id. is \[2, '7'\]"):
        Tokenizer.load(
            tiny_folder(tmp_path, {"generation_config.json": {"eos_token_id": [2, "7"]}})
        )
