import json

import pytest

from tests.cli.command import call
from tests.makers import small_tekken
from tests.model.writers import safetensors, tiny_folder, tiny_gguf, write_folder, write_gguf
from tests.support import HUB, data, data_files, load
from tokenlane import InvalidInput, LoadError, inspect_model

VLM = {"vision_config": {"depth": 2}, "video_token_id": 5, "image_token_id": 4}
INDEX = "model.safetensors.index.json"


def index(*names):
    return {"weight_map": dict.fromkeys(names, "model-00001-of-00002.safetensors")}


@pytest.mark.parametrize("config", data_files("configs/*/config.json"))
def test_real_configs(config):
    truth = json.loads(data("configs", "truth.json").read_text())[config.parent.name]
    report = inspect_model(config.parent)
    assert report.modalities == {"text", *truth["non_text_inputs"]}
    assert all(report.evidence[modality] for modality in report.modalities)
    assert inspect_model(config).modalities == report.modalities


def test_hub_vlm_shows_its_config_and_its_tensors():
    report = inspect_model(HUB["smolvlm"])
    assert report.modalities == {"text", "image"}
    assert "model.safetensors lists model.vision_model" in report.evidence["image"][-1]
    assert (report.context_length, report.end_ids) == (8192, load("smolvlm").end_ids)
    assert "images" in report.template_supports
    assert report.problems == ()


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"config.json": VLM | {"vision_config": None}}, "vision_config is empty"),
        ({"config.json": VLM | {"vision_config": {}}}, "vision_config is empty"),
        ({"config.json": VLM | {"language_model_only": True}}, "language_model_only"),
        ({INDEX: index("language_model.embed_tokens.weight")}, "no image tensors"),
        ({"model.safetensors": safetensors("lm_head.weight")}, "no image tensors"),
    ],
)
def test_vlm_without_its_encoder_is_text_only(tmp_path, files, reason):
    leftovers = {"config.json": VLM, "video_preprocessor_config.json": {"fps": 2}}
    report = inspect_model(write_folder(tmp_path, leftovers | files))
    assert report.modalities == {"text"}
    assert reason in report.evidence["text"][0]


@pytest.mark.parametrize(
    "tensor", ["visual.blocks.0.w", "model.mm_projector.0.w", "vpm.encoder.w", "vision_tower.w"]
)
def test_each_encoder_is_checked_against_the_index(tmp_path, tensor):
    files = {"config.json": VLM | {"audio_config": {"layers": 2}}, INDEX: index("lm.w", tensor)}
    assert inspect_model(write_folder(tmp_path, files)).modalities == {"text", "image", "video"}


def test_weights_that_were_not_pulled_are_no_evidence(tmp_path):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    write_folder(tmp_path, {"config.json": VLM, "model.safetensors": pointer})
    assert "image" in inspect_model(tmp_path).modalities
    write_folder(tmp_path, {"model.safetensors": safetensors("visual.w")[:20]})
    with pytest.raises(LoadError, match="safetensors header"):
        inspect_model(tmp_path)


def test_caller_overrides_the_files(tmp_path):
    write_folder(tmp_path, {"config.json": VLM})
    assert inspect_model(tmp_path, modalities=["audio"]).modalities == {"text", "audio"}
    assert inspect_model(tmp_path, modalities=[]).modalities == {"text"}
    for wrong in (["smell"], "image", [["image"]]):
        with pytest.raises(InvalidInput) as error:
            inspect_model(tmp_path, modalities=wrong)
        assert error.value.param == "modalities"


def test_template_abilities_and_reply_format():
    report = inspect_model(data("tokenizers", "qwen3"))
    assert report.template_supports == {"system", "tools", "parallel_tool_calls", "reasoning"}
    assert report.reply_format is not None
    assert inspect_model(HUB["smollm2"]).template_supports == {"system"}
    assert inspect_model(HUB["gpt2"]).template_supports is None


@pytest.mark.parametrize("template", ["{% if %}", "{{ raise_exception('no') }}"])
def test_broken_template_is_a_problem_and_no_error(tmp_path, template):
    report = inspect_model(tiny_folder(tmp_path, {"chat_template.jinja": template}))
    assert report.template_supports is None
    assert "template" in report.problems[0]


def test_model_whose_tokenizer_needs_remote_code_is_still_described(tmp_path):
    tokenizer = {
        "auto_map": {"AutoTokenizer": ["own.Own", None]},
        "eos_token": "[EOS]",
        "added_tokens_decoder": {"9": {"content": "[EOS]"}},
    }
    files = {"config.json": VLM, "tokenizer_config.json": tokenizer, "tokenizer.model": ""}
    report = inspect_model(write_folder(tmp_path, files))
    assert (report.end_ids, len(report.modalities)) == ({9}, 3)
    assert "remote code" in report.problems[0]


def test_empty_folder_is_refused(tmp_path):
    with pytest.raises(LoadError, match=r"no config\.json"):
        inspect_model(tmp_path)


def test_gguf_takes_only_its_own_projector(tmp_path):
    seeing = tiny_gguf(tmp_path / "eye-Q4_0.gguf", {"llama.context_length": 64}, eot_token_id=259)
    blind = tiny_gguf(tmp_path / "other-Q4_0.gguf")
    write_gguf(tmp_path / "mmproj-eye-f16.gguf", {"clip.has_vision_encoder": True})
    write_gguf(tmp_path / "mmproj-f16.gguf", {"clip.has_audio_encoder": True})
    report = inspect_model(seeing)
    assert report.modalities == {"text", "image"}
    assert (report.context_length, report.end_ids) == (64, {258, 259})
    assert inspect_model(blind).modalities == {"text"}


def test_gguf_with_an_unknown_split_is_still_described(tmp_path):
    path = tiny_gguf(tmp_path / "m.gguf", {"llama.vision.block_count": 2}, pre="next-year")
    report = inspect_model(path)
    assert (report.modalities, report.end_ids) == ({"text", "image"}, {258})
    assert "next-year" in report.problems[0]


def test_command_prints_a_table_or_json(tmp_path):
    source = str(tiny_folder(tmp_path, {"config.json": VLM | {"max_position_embeddings": 64}}))
    table = call("inspect", source).stdout.decode()
    assert "Modalities      text, image, video\n" in table
    assert "  image         config.json has vision_config\n" in table
    printed = json.loads(call("inspect", source, "--json", "--modality", "audio").stdout)
    assert (printed["modalities"], printed["context_length"]) == (["text", "audio"], 64)


def test_an_index_that_git_lfs_has_not_fetched_is_no_evidence(tmp_path):
    pointer = "version https://git-lfs.github.com/spec/v1\n"
    tiny_folder(tmp_path, {"config.json": VLM, INDEX: pointer})
    assert inspect_model(tmp_path).evidence["image"] == ("config.json has vision_config",)


@pytest.mark.parametrize(
    "files",
    [
        {"video_preprocessor_config.json": {"fps": 2}},
        {"processor_config.json": {"video_processor": {"fps": 2}}},
    ],
)
def test_a_processors_file_alone_shows_video(tmp_path, files):
    config = {"config.json": {"vision_config": {"depth": 2}}}
    assert "video" not in inspect_model(write_folder(tmp_path, config)).modalities
    assert "video" in inspect_model(write_folder(tmp_path, files)).modalities


@pytest.mark.parametrize(("calls", "is_parallel"), [("[:1]", False), ("", True)])
def test_parallel_calls_are_supported_only_if_the_template_writes_each(
    tmp_path, calls, is_parallel
):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
        f"{{{{ (m.tool_calls or []){calls} | tojson }}}}{{% endfor %}}"
    )
    (tiny_folder(tmp_path) / "chat_template.jinja").write_text(template)
    supports = inspect_model(tmp_path).template_supports
    assert "tools" in supports
    assert ("parallel_tool_calls" in supports) == is_parallel


def cannot(tmp_path, files):
    return inspect_model(tiny_folder(tmp_path, files)).cannot


def test_a_model_without_a_template_is_told_what_to_pass(tmp_path):
    reasons = cannot(tmp_path, {})
    assert reasons.keys() == {"chat", "tools", "images"}
    assert "--chat-template" in reasons["chat"]


def test_tools_whose_calls_cannot_be_read_need_a_reply_format(tmp_path):
    reasons = cannot(tmp_path, {"chat_template.jinja": "{{ tools }}{{ messages }}"})
    assert "chat" not in reasons
    assert "--reply-format" in reasons["tools"]


def test_images_need_a_known_layout_and_a_template_that_writes_them(tmp_path):
    seeing = {"vision_config": {"depth": 2}, "model_type": "glm4v"}
    parts = "{% for p in messages[0].content %}{{ p.text or '<|image|>' }}{% endfor %}"
    files = {"config.json": seeing, "chat_template.jinja": parts}
    assert "images" not in cannot(tmp_path, files)
    unknown = {"config.json": seeing | {"model_type": "owl_vl"}}
    assert "model type 'owl_vl'" in cannot(tmp_path, files | unknown)["images"]
    plain = {"chat_template.jinja": "{{ messages[0].content + '' }}"}
    assert "--chat-template" in cannot(tmp_path, files | plain)["images"]


def test_deepseek_v4_is_reported_with_its_built_in_template(tmp_path):
    config = {"config.json": {"model_type": "deepseek_v4"}}
    report = inspect_model(tiny_folder(tmp_path / "whole", config))
    assert (report.built_in_template, report.reply_format) == ("deepseek_v4", "dsml")
    assert report.cannot.keys() == {"images"}
    assert "chat" in inspect_model(write_folder(tmp_path / "no-tokenizer", config)).cannot


def test_mistrals_own_folder_can_do_everything(tmp_path):
    files = {"tekken.json": small_tekken("v13"), "params.json": {"vision_encoder": {"dim": 8}}}
    report = inspect_model(write_folder(tmp_path, files))
    assert (report.cannot, report.reply_format) == ({}, "mistral")
    assert report.evidence["image"] == ("params.json has vision_encoder",)
    assert report.template_supports >= {"system", "parallel_tool_calls", "reasoning"}
