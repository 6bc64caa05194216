import logging
import os
import subprocess
import sys
import time

import pytest
from huggingface_hub import constants

from tests import makers
from tests.model.mock_hub import serving
from tests.model.writers import safetensors, tiny_gguf, tiny_tokenizer, write_folder
from tests.support import HUB
from tokenlane import LoadError, Renderer, Tokenizer, inspect_model
from tokenlane.model import hub_client
from tokenlane.model.load import load_model

NAME = "owner/name"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.files = {"tokenizer.json": tiny_tokenizer(), "config.json": {"eos_token_id": 258}}
        yield hub


@pytest.fixture
def gguf(tmp_path):
    """Metadata that takes two range requests, then tensors."""
    metadata = tiny_gguf(tmp_path / "x.gguf", {"general.description": "x" * 1_500_000})
    return metadata.read_bytes() + bytes(8_000_000)


def test_real_repository_loads_by_name():
    assert Tokenizer.load(HUB["smollm2"]).encode("in 20480") == [254, 216, 34, 32, 36, 40, 32]


def test_only_needed_files_are_fetched_and_only_once(hub):
    hub.files |= dict.fromkeys(("vocab.json", "merges.txt", "spiece.model", "a.gguf"), "")
    hub.files |= {"model.safetensors": "", "additional_chat_templates/rag.jinja": "R"}
    for _ in range(2):
        assert load_model(NAME).info.chat_templates == {"rag": "R"}
    assert hub.fetched == ["config.json", "additional_chat_templates/rag.jinja", "tokenizer.json"]


def test_older_files_are_fetched_when_there_is_no_tokenizer_json(hub):
    hub.files = {"vocab.txt": "[UNK]\n[CLS]\n[SEP]\ntea\n", "added_tokens.json": {"cup": 4}}
    assert Tokenizer.load(NAME).encode("Tea cup") == [1, 3, 4, 2]


@pytest.mark.parametrize("family", ["mistral_v13", "kimi_k3"])
def test_a_makers_own_files_chat_by_name_and_then_offline(hub, monkeypatch, tmp_path, family):
    if family == "kimi_k3":
        files = makers.kimi_files(3000)
    else:
        files = {"tekken.json": makers.small_tekken("v13"), "params.json": {"dim": 8}}
    chat = [{"role": "user", "content": "Who hoots?"}]
    expected = Renderer(Tokenizer.load(write_folder(tmp_path / "local", files))).render(chat).ids
    hub.files = files | {"tokenization_kimi.py": "", "consolidated.safetensors": ""}
    assert Renderer(Tokenizer.load(NAME)).render(chat).ids == expected
    assert sorted(hub.fetched) == sorted(files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Renderer(Tokenizer.load(NAME)).render(chat).ids == expected
    assert inspect_model(NAME).built_in_template == family


@pytest.mark.parametrize("template", [None, "{{ messages }}"])
def test_tekken_beside_a_tokenizer_json_is_fetched_only_to_choose_a_template(hub, template):
    hub.files["tekken.json"] = makers.small_tekken("v13")
    hub.files["tokenizer_config.json"] = {"chat_template": template}
    assert load_model(NAME).info.built_in_template == (None if template else "mistral_v13")
    assert ("tekken.json" in hub.fetched) == (template is None)


def test_new_commit_replaces_the_cached_one(hub):
    load_model(NAME)
    hub.commit, hub.files["config.json"] = "b" * 40, {"eos_token_id": 257}
    assert load_model(NAME).info.end_ids == [257]
    assert load_model(NAME, "a" * 40).info.end_ids == [258]


@pytest.mark.parametrize("faults", [[500, 503], [429, 429], ["hang"], ["drip"], ["garbage"]])
def test_failing_hub_gives_an_error_or_else_the_cache(hub, monkeypatch, faults):
    with monkeypatch.context() as patch:
        patch.setattr(hub_client, "DOWNLOAD_DEADLINE", 0.2)
        hub.faults = list(faults)
        with pytest.raises(LoadError, match="cannot be fetched from the hub"):
            load_model(NAME)
    load_model(NAME)
    monkeypatch.setattr(hub_client, "LISTING_DEADLINE", 0.2)
    hub.faults = list(faults)
    assert load_model(NAME).info.end_ids == [258]


def test_one_server_error_is_retried(hub):
    hub.faults = [None, 502]
    assert load_model(NAME).info.end_ids == [258]


def test_download_that_broke_off_is_not_taken_for_the_model(hub, monkeypatch):
    monkeypatch.setattr(hub_client, "_FIRST_PAUSE", 0.001)
    hub.faults = [None, None, *[500] * 5]
    with pytest.raises(LoadError, match="HTTP 500"):
        load_model(NAME, hub.commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LoadError, match="HF_HUB_OFFLINE"):
        load_model(NAME, hub.commit)


def fill_cache(tmp_path, present=(), absent=()):
    """As the hub library leaves it, with a tokenizer.json and these configs."""
    commit = "c" * 40
    files = {"refs/main": commit, "blobs/0": ""}
    files[f"snapshots/{commit}/tokenizer.json"] = tiny_tokenizer()
    files |= {f"snapshots/{commit}/{name}": {} for name in present}
    files |= {f".no_exist/{commit}/{name}": "" for name in absent}
    write_folder(tmp_path / "cache/models--owner--name", files)


NEEDED = ["tokenizer_config.json", "config.json", "generation_config.json", "chat_template.jinja"]


@pytest.fixture
def failing_hub(hub, monkeypatch):
    monkeypatch.setattr(hub_client, "_FIRST_PAUSE", 0.001)
    hub.faults = [503] * 20
    return hub


@pytest.mark.usefixtures("failing_hub")
@pytest.mark.parametrize("unknown", NEEDED)
def test_cache_stands_in_only_when_each_config_is_there_or_known_absent(tmp_path, unknown):
    fill_cache(tmp_path, absent=set(NEEDED) - {unknown})
    with pytest.raises(LoadError, match=f"lacks {unknown}.*HTTP 503"):
        load_model(NAME)
    fill_cache(tmp_path, absent=NEEDED)
    assert Tokenizer.load(NAME).encode("ab") == [256]


@pytest.mark.usefixtures("hub")
def test_offline_a_cache_with_gaps_needs_the_tokenizer_config_and_warns(
    monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fill_cache(tmp_path)
    with pytest.raises(LoadError, match=r"lacks tokenizer_config\.json"):
        load_model(NAME)
    fill_cache(tmp_path, present=NEEDED[:2], absent=["chat_template.jinja"])
    with caplog.at_level(logging.WARNING):
        assert Tokenizer.load(NAME).encode("ab") == [256]
    assert "lacks generation_config.json." in caplog.text


@pytest.mark.usefixtures("failing_hub")
def test_cache_that_records_no_absent_files_still_stands_in(tmp_path):
    files = {"tokenizer.json": tiny_tokenizer(), "tokenizer_config.json": {"eos_token": "</s>"}}
    write_folder(tmp_path / "cache/models--owner--name/snapshots" / ("c" * 40), files)
    assert load_model(NAME, "c" * 40).info.end_ids == [258]


@pytest.mark.parametrize("headers", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_rate_limit_is_waited_out(hub, headers):
    hub.faults = [(429, headers)]
    start = time.monotonic()
    assert load_model(NAME).info.end_ids == [258]
    assert time.monotonic() - start >= 1


@pytest.mark.timeout(20)
@pytest.mark.parametrize("wait", ["3600", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_rate_limit_that_outlasts_the_deadline_is_reported_at_once(hub, wait):
    hub.faults = [(429, {"Retry-After": wait})]
    with pytest.raises(LoadError, match=r"rate limit.*Try again in \d+ seconds"):
        load_model(NAME)


def test_dropped_downloads_are_tried_again(hub):
    hub.faults = ["drop", None, "drop", 503, None, "drop"]
    assert load_model(NAME).info.end_ids == [258]


@pytest.mark.parametrize(
    ("status", "code", "reason"),
    [
        (401, "", "Invalid credentials in Authorization header"),
        (403, "GatedRepo", "Your request is awaiting a review"),
        (403, "", "Please enable access to public gated repositories in your token's settings"),
    ],
)
@pytest.mark.parametrize("sound_replies", [0, 1])
def test_refusal_gives_the_hubs_own_reason(hub, status, code, reason, sound_replies):
    refusal = (status, {"X-Error-Code": code, "X-Error-Message": reason})
    hub.faults = [*[None] * sound_replies, refusal]
    with pytest.raises(LoadError, match=reason) as caught:
        load_model(NAME)
    assert "not found" not in str(caught.value)


def test_mirror_that_lists_no_files_loads(hub, gguf):
    hub.is_mirror = True
    hub.files |= {"chat_template.jinja": "T", "tiny.gguf": gguf}
    info = load_model(NAME).info
    assert (info.end_ids, info.chat_templates) == ([258], {"default": "T"})
    assert Tokenizer.load(f"{NAME}/tiny.gguf").encode("ab") == [256]


def test_file_that_a_mirror_refuses_is_not_taken_for_absent(hub):
    hub.is_mirror = True
    hub.faults = [None, 403]
    with pytest.raises(LoadError, match="HTTP 403"):
        load_model(NAME)


def test_hub_library_can_read_the_cache_that_we_fill(hub, tmp_path):
    from huggingface_hub import scan_cache_dir, try_to_load_from_cache

    load_model(NAME, "v1")
    assert os.path.isfile(try_to_load_from_cache(NAME, "config.json", revision="v1"))
    assert not scan_cache_dir(tmp_path / "cache").warnings


def test_gated_repository_says_so_and_opens_with_a_token(hub, monkeypatch):
    hub.gated = True
    with pytest.raises(LoadError, match=r"is gated.*HF_TOKEN"):
        load_model(NAME)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert load_model(NAME).info.end_ids == [258]


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        ("owner/other", None, "not found on the hub"),
        (NAME, "v2", "no revision 'v2'"),
        (NAME, "../v1", "no branch, tag or commit"),
        (f"{NAME}/x.gguf", None, "has no file x.gguf"),
        *((path, None, "Check the path") for path in ("./gone", "gone.gguf", "", "a\0", "a/b/c")),
    ],
)
def test_what_is_missing_is_named(hub, source, revision, message):
    with pytest.raises(LoadError, match=message):
        load_model(source, revision)


def test_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").write_text("A file is in the way.")
    with pytest.raises(LoadError, match="Set HF_HOME"):
        load_model(NAME)


@pytest.mark.parametrize("source", [NAME, f"{NAME}/Q8_0/tiny-Q8_0-00001-of-00002.gguf"])
def test_only_the_metadata_of_a_gguf_is_fetched(hub, monkeypatch, gguf, source):
    parts = [f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    hub.files = dict.fromkeys([*parts, "tiny-Q4_K_M.gguf", "mmproj-F16.gguf"], gguf)
    assert Tokenizer.load(source).encode("ab") == [256]
    assert set(hub.fetched) == {parts[0]}
    assert hub.bytes_sent < 2_200_000
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Tokenizer.load(source).encode("ab") == [256]


def test_gguf_loads_from_a_server_that_ignores_ranges(hub, gguf):
    hub.files, hub.ignores_ranges = {"tiny.gguf": gguf}, True
    assert Tokenizer.load(NAME).encode("ab") == [256]


def test_cut_gguf_on_the_hub_is_refused(hub, gguf):
    hub.files = {"tiny.gguf": gguf[:1_200_000]}
    with pytest.raises(LoadError, match="cut off"):
        load_model(NAME)


def test_inspection_fetches_only_the_header_of_the_weights(hub):
    weights = safetensors("model.layers.0.mlp.weight") + bytes(1_000_000)
    hub.files = {"config.json": {"vision_config": {"depth": 2}}, "model.safetensors": weights}
    assert inspect_model(NAME).modalities == {"text"}
    assert hub.bytes_sent < 1000


def test_inspection_finds_the_projector_of_a_gguf(hub, gguf, tmp_path):
    projector = tiny_gguf(tmp_path / "p.gguf", {"clip.has_vision_encoder": True}).read_bytes()
    hub.files = {"Q4_0/tiny-Q4_0.gguf": gguf, "mmproj-F16.gguf": projector}
    for source in (NAME, f"{NAME}/Q4_0/tiny-Q4_0.gguf"):
        assert inspect_model(source).modalities == {"text", "image"}


def test_cache_does_not_choose_among_several_models(hub, gguf):
    hub.files = {"small.gguf": gguf, "large.gguf": gguf}
    load_model(f"{NAME}/small.gguf")
    with pytest.raises(LoadError, match="several models"):
        load_model(NAME)


def test_repository_that_is_no_language_model_says_so(hub):
    hub.files = {"README.md": ""}
    with pytest.raises(LoadError, match="no tokenizer and no configs"):
        load_model(NAME)


def test_download_prints_nothing_and_leaves_nothing_behind(hub, tmp_path):
    program = f"""
import sys, threading, psutil
from tokenlane.model.load import load_model
before = psutil.Process().num_fds()
assert load_model({NAME!r}).info.end_ids == [258]
assert psutil.Process().num_fds() == before
assert threading.active_count() == 1
assert "multiprocessing.synchronize" not in sys.modules
"""
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | settings, capture_output=True, timeout=60
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
