import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from tests import makers
from tests.model.mock_hub import serving
from tests.model.sentence_files import modules
from tests.model.writers import safetensors, tiny_gguf, tiny_tokenizer, write_folder
from tests.support import HUB
from tokenlane import LoadError, Renderer, Tokenizer, inspect_model
from tokenlane.model import downloads

NAME = "owner/name"
# True replies to the request for the list of files, and to the HEAD request for the first file.
UNTIL_A_BODY = [None, None]
CHAT = [{"role": "user", "content": "Who hoots?"}]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.files = {"tokenizer.json": tiny_tokenizer(), "config.json": {"eos_token_id": 258}}
        yield hub


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries, which are noted here and not waited out."""
    noted = []
    clock = SimpleNamespace(sleep=noted.append, time=time.time, monotonic=time.monotonic)
    for module in ("utils._http", "file_download"):
        monkeypatch.setattr(f"huggingface_hub.{module}.time", clock)
    monkeypatch.setattr(downloads, "time", clock)
    return noted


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
        assert Renderer(Tokenizer.load(NAME)).render(CHAT, chat_template="rag").text == "R"
    assert hub.fetched == ["config.json", "additional_chat_templates/rag.jinja", "tokenizer.json"]


def test_older_files_are_fetched_when_there_is_no_tokenizer_json(hub):
    hub.files = {"vocab.txt": "[UNK]\n[CLS]\n[SEP]\ntea\n", "added_tokens.json": {"cup": 4}}
    assert Tokenizer.load(NAME).encode("Tea cup") == [1, 3, 4, 2]


@pytest.mark.extended
@pytest.mark.parametrize("family", ["mistral_v13", "kimi_k3"])
def test_a_makers_own_files_chat_by_name_and_then_offline(hub, monkeypatch, tmp_path, family):
    if family == "kimi_k3":
        files = makers.kimi_files(3000)
    else:
        files = {"tekken.json": makers.small_tekken("v13"), "params.json": {"dim": 8}}
    expected = Renderer(Tokenizer.load(write_folder(tmp_path / "local", files))).render(CHAT).ids
    hub.files = files | {"tokenization_kimi.py": "", "consolidated.safetensors": ""}
    assert Renderer(Tokenizer.load(NAME)).render(CHAT).ids == expected
    assert sorted(hub.fetched) == sorted(files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Renderer(Tokenizer.load(NAME)).render(CHAT).ids == expected
    assert inspect_model(NAME).built_in_template == family


@pytest.mark.parametrize("template", [None, "{{ messages }}"])
def test_tekken_beside_a_tokenizer_json_is_fetched_only_to_choose_a_template(hub, template):
    hub.files["tekken.json"] = makers.small_tekken("v13")
    hub.files["tokenizer_config.json"] = {"chat_template": template}
    assert inspect_model(NAME).built_in_template == (None if template else "mistral_v13")
    assert ("tekken.json" in hub.fetched) == (template is None)


def test_new_commit_replaces_the_cached_one(hub):
    Tokenizer.load(NAME)
    hub.commit, hub.files["config.json"] = "b" * 40, {"eos_token_id": 257}
    assert Tokenizer.load(NAME).end_ids == {257}
    assert Tokenizer.load(NAME, revision="a" * 40).end_ids == {258}


@pytest.mark.usefixtures("pauses")
@pytest.mark.parametrize("faults", [[503] * 5, [429] * 5, ["hang"], ["drip"], ["garbage"]])
def test_failing_hub_gives_an_error_or_else_the_cache(hub, monkeypatch, faults):
    with monkeypatch.context() as patch:
        patch.setattr(downloads, "DOWNLOAD_DEADLINE", 0.5)
        hub.faults = list(faults)
        with pytest.raises(LoadError, match="cannot be fetched from the hub"):
            Tokenizer.load(NAME)
    Tokenizer.load(NAME)
    monkeypatch.setattr(downloads, "LISTING_DEADLINE", 0.2)
    hub.faults = list(faults)
    assert Tokenizer.load(NAME).end_ids == {258}


@pytest.mark.extended
@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "faults", [[None, "hang"], [*UNTIL_A_BODY, "hang"], [*UNTIL_A_BODY, "drip"]]
)
def test_download_of_a_file_ends_at_the_deadline(hub, monkeypatch, pauses, faults):
    monkeypatch.setattr(downloads, "DOWNLOAD_DEADLINE", 0.5)
    hub.faults = list(faults)
    with pytest.raises(LoadError, match=r"no whole answer came in 0\.5 seconds"):
        Tokenizer.load(NAME)


def test_library_alone_waits_for_as_long_as_a_reply_drips(hub, monkeypatch, pauses):
    """This is why downloads have a deadline of ours."""
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
    hub.faults = [None, "drip"]
    with ThreadPoolExecutor() as threads:
        download = threads.submit(hf_hub_download, NAME, "config.json", revision=hub.commit)
        finished, _ = wait([download], timeout=1)
        hub.closing.set()
    assert not finished


def test_library_alone_gives_up_on_one_server_error(hub):
    """This is why we try again."""
    hub.faults = [None, 502]
    with pytest.raises(HfHubHTTPError, match="502"):
        hf_hub_download(NAME, "config.json", revision=hub.commit)


@pytest.mark.timeout(20)
@pytest.mark.parametrize("until", ["3600", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_rate_limit_that_outlasts_the_deadline_is_reported_at_once(hub, until):
    hub.faults = [(429, {"Retry-After": until})]
    with pytest.raises(LoadError, match=r"rate limit.*Try again in \d+ seconds"):
        Tokenizer.load(NAME)


def test_file_that_is_too_large_is_not_fetched(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "MAX_FILE_BYTES", 1000)
    with pytest.raises(LoadError, match="a file is over"):
        Tokenizer.load(NAME)
    assert all(file.stat().st_size < 1000 for file in tmp_path.rglob("blobs/*"))


@pytest.mark.parametrize(
    "faults", [[503], ["drop"], [None, 502], [*UNTIL_A_BODY, 502], [*UNTIL_A_BODY, "drop"]]
)
def test_failure_that_passes_is_tried_again(hub, pauses, faults):
    hub.faults = list(faults)
    assert Tokenizer.load(NAME).end_ids == {258}
    assert not hub.faults


@pytest.mark.usefixtures("pauses")
def test_download_that_broke_off_is_not_taken_for_the_model(hub, monkeypatch):
    hub.faults = [*UNTIL_A_BODY, None, *[500] * 40]
    with pytest.raises(LoadError, match="HTTP 500"):
        Tokenizer.load(NAME, revision=hub.commit)
    assert hub.fetched == ["config.json"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LoadError, match="HF_HUB_OFFLINE"):
        Tokenizer.load(NAME, revision=hub.commit)


@pytest.mark.usefixtures("pauses")
def test_cached_commit_still_loads_after_the_next_one_broke_off(hub):
    Tokenizer.load(NAME)
    hub.commit, hub.files["config.json"] = "b" * 40, {"eos_token_id": 257}
    hub.faults = [*UNTIL_A_BODY, None, *[500] * 40]
    for _ in range(2):
        assert Tokenizer.load(NAME).end_ids == {258}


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
def failing_hub(hub, pauses):
    hub.faults = [503] * 40
    return hub


@pytest.mark.usefixtures("failing_hub")
@pytest.mark.parametrize("unknown", NEEDED)
def test_cache_stands_in_only_when_each_config_is_there_or_known_absent(tmp_path, unknown):
    fill_cache(tmp_path, absent=set(NEEDED) - {unknown})
    with pytest.raises(LoadError, match=f"lacks {unknown}.*HTTP 503"):
        Tokenizer.load(NAME)
    fill_cache(tmp_path, absent=NEEDED)
    assert Tokenizer.load(NAME).encode("ab") == [256]


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("unknown", NEEDED)
def test_offline_cache_with_a_gap_is_refused(monkeypatch, tmp_path, unknown):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fill_cache(tmp_path, present=set(NEEDED) - {unknown})
    with pytest.raises(LoadError, match=f"lacks {unknown},.*HF_HUB_OFFLINE") as refusal:
        Tokenizer.load(NAME)
    folder = str(refusal.value).rpartition(": ")[2]
    assert Tokenizer.load(folder).encode("ab") == [256]


@pytest.mark.usefixtures("failing_hub")
def test_cache_that_cannot_say_which_files_are_absent_is_refused(tmp_path):
    files = {"tokenizer.json": tiny_tokenizer(), "tokenizer_config.json": {"bos_token": "<s>"}}
    write_folder(tmp_path / "cache/models--owner--name/snapshots" / ("c" * 40), files)
    with pytest.raises(LoadError, match=r"generation_config\.json, special_tokens_map\.json"):
        Tokenizer.load(NAME, revision="c" * 40)


READ_FILES = {
    "generation_config.json": {"eos_token_id": 257},
    "tokenizer_config.json": {"chat_template": "Old"},
    "special_tokens_map.json": {"eos_token": "</s>"},
    "chat_template.jinja": "New",
    "additional_chat_templates/rag.jinja": "R",
    "processor_config.json": {},
    "modules.json": [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}],
    "1_Pooling/config.json": {},
}


@pytest.mark.parametrize("lost", READ_FILES)
def test_offline_cache_that_lost_any_file_is_refused(hub, monkeypatch, tmp_path, lost):
    hub.files |= READ_FILES
    Tokenizer.load(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Tokenizer.load(NAME).end_ids == {257, 258}
    (tmp_path / "cache/models--owner--name/snapshots" / hub.commit / lost).unlink()
    with pytest.raises(LoadError, match=f"lacks {lost},"):
        Tokenizer.load(NAME)


@pytest.mark.usefixtures("failing_hub")
def test_hub_librarys_list_of_files_says_which_are_absent(tmp_path):
    fill_cache(tmp_path, present=["config.json"])
    files = dict.fromkeys(["tokenizer.json", "config.json", "params.json", "model.safetensors"], 0)
    tree = {f"trees/{'c' * 40}.json": {"format_version": 1, "files": files}}
    write_folder(tmp_path / "cache/models--owner--name", tree)
    assert Tokenizer.load(NAME).encode("ab") == [256]


@pytest.mark.parametrize("headers", [{"Retry-After": "7"}, {"RateLimit": '"api";r=0;t=7'}])
def test_rate_limit_is_waited_out(hub, pauses, headers):
    hub.faults = [(429, headers)]
    assert Tokenizer.load(NAME).end_ids == {258}
    assert sum(pauses) >= 7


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
    hub.faults = [*[None] * sound_replies, refusal, refusal]
    with pytest.raises(LoadError, match=reason) as caught:
        Tokenizer.load(NAME)
    assert "not found" not in str(caught.value)


def test_mirror_that_lists_no_files_loads(hub, gguf):
    hub.is_mirror = True
    hub.files |= {"chat_template.jinja": "T", "tiny.gguf": gguf}
    tokenizer = Tokenizer.load(NAME)
    assert (tokenizer.end_ids, Renderer(tokenizer).render(CHAT).text) == ({258}, "T")
    assert Tokenizer.load(f"{NAME}/tiny.gguf").encode("ab") == [256]


@pytest.mark.parametrize("is_mirror", [False, True])
def test_settings_of_an_embedder_are_fetched_and_its_weights_are_not(hub, is_mirror):
    hub.is_mirror = is_mirror
    settings = {"sentence_bert_config.json": {}, "1_Dense/config.json": {"bias": True}}
    hub.files |= {**modules("Dense"), **settings, "1_Dense/model.safetensors": ""}
    Tokenizer.load(NAME)
    assert hub.fetched == ["config.json", "modules.json", *settings, "tokenizer.json"]


def test_file_that_a_mirror_refuses_is_not_taken_for_absent(hub):
    hub.is_mirror = True
    hub.faults = [None, 403]
    with pytest.raises(LoadError, match="HTTP 403"):
        Tokenizer.load(NAME)


def test_hub_library_can_read_the_cache_that_we_fill(hub, tmp_path):
    from huggingface_hub import scan_cache_dir, try_to_load_from_cache

    Tokenizer.load(NAME, revision="v1")
    assert os.path.isfile(try_to_load_from_cache(NAME, "config.json", revision="v1"))
    assert not scan_cache_dir(tmp_path / "cache").warnings


def test_gated_repository_says_so_and_opens_with_a_token(hub, monkeypatch):
    hub.gated = True
    with pytest.raises(LoadError, match=r"is gated.*HF_TOKEN"):
        Tokenizer.load(NAME)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert Tokenizer.load(NAME).end_ids == {258}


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
        Tokenizer.load(source, revision=revision)


def test_token_goes_to_the_hub_alone_and_into_no_error(hub, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as first:
        first.files = hub.files
        elsewhere = f"{hub.url}/{NAME}/resolve/{hub.commit}/config.json"
        moved = (302, {"Location": elsewhere, "X-Linked-Etag": "e", "X-Linked-Size": "20"})
        first.faults = [None, moved]
        hub.faults = [403]
        with pytest.raises(LoadError, match="HTTP 403") as caught:
            Tokenizer.load(NAME)
    assert (set(first.authorizations), hub.authorizations) == ({"Bearer not-accepted"}, [None])
    assert "not-accepted" not in str(caught.value)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_cache_that_cannot_be_written_is_named(hub, tmp_path, gguf, is_gguf):
    if is_gguf:
        hub.files = {"tiny.gguf": gguf}
    (tmp_path / "cache").write_text("A file is in the way.")
    with pytest.raises(LoadError, match="Set HF_HOME"):
        Tokenizer.load(NAME)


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
        Tokenizer.load(NAME)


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
    Tokenizer.load(f"{NAME}/small.gguf")
    with pytest.raises(LoadError, match="several models"):
        Tokenizer.load(NAME)


def test_repository_that_is_no_language_model_says_so(hub):
    hub.files = {"README.md": ""}
    with pytest.raises(LoadError, match="no tokenizer and no configs"):
        Tokenizer.load(NAME)


def test_download_prints_nothing_and_leaves_nothing_behind(hub, tmp_path):
    program = f"""
import sys, threading, psutil
from tokenlane import Tokenizer
before = psutil.Process().num_fds()
assert Tokenizer.load({NAME!r}).end_ids == {{258}}
assert psutil.Process().num_fds() == before
assert threading.active_count() == 1
assert "multiprocessing.synchronize" not in sys.modules
"""
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | settings, capture_output=True, timeout=60
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
