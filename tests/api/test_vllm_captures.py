"""Requests that a real vLLM answered, replayed here."""

import json

import pytest

from tests.support import data

SAME = [
    *("chat_render", "chat_render_stream", "completion_render", "completion_render_offsets"),
    *("detokenize", "empty_prompt", "err_detok_empty"),
    *("tokenize_continue", "tokenize_messages", "tokenize_prompt"),
    *("truncate_default", "truncate_left", "truncate_right"),
]
REFUSED = [
    *("err_detok_float", "err_detok_negative", "err_detok_u32", "err_detok_u64"),
    *("err_empty_messages", "err_empty_messages_render", "err_model", "err_no_fields"),
    *("err_render_ids_empty", "err_render_ids_negative", "err_request_template"),
    *("err_surrogate_messages", "err_surrogate_prompt", "err_surrogate_render"),
]
# vLLM answers 200 to these, and drops or passes on what it cannot handle.
REFUSED_ONLY_HERE = [
    *("err_detok_oov", "err_render_ids_oov", "err_render_ids_u32", "tools_unsupported_by_template")
]


def replay(server, name):
    capture = json.loads(data("wire", "vllm-render", f"{name}.json").read_text())
    body = (capture["request"] and json.dumps(capture["request"])) or "{}"
    return capture, server.request(capture["method"], capture["path"], content=body)


def without_request_ids(body):
    if isinstance(body, list):
        return [without_request_ids(item) for item in body]
    return body | {"request_id": len(body.get("request_id", ""))}


@pytest.mark.parametrize("name", SAME)
def test_the_answer_equals_vllms(smollm2, name):
    capture, response = replay(smollm2, name)
    assert without_request_ids(response.json()) == without_request_ids(capture["response"])


@pytest.mark.parametrize("name", REFUSED)
def test_the_error_has_vllms_status_and_shape(smollm2, name):
    capture, response = replay(smollm2, name)
    error = response.json()["error"]
    assert response.status_code == error["code"] == capture["status"]
    assert error.keys() == capture["response"]["error"].keys()


@pytest.mark.parametrize("name", REFUSED_ONLY_HERE)
def test_what_vllm_mishandles_is_refused(smollm2, name):
    _, response = replay(smollm2, name)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "BadRequestError")


def test_models_has_vllms_fields(smollm2):
    capture, response = replay(smollm2, "models")
    [ours], [theirs] = response.json()["data"], capture["response"]["data"]
    assert ours.keys() == theirs.keys()
    assert (ours["id"], ours["max_model_len"]) == (theirs["id"], theirs["max_model_len"])


def test_tokenizer_info_agrees_with_vllms(smollm2):
    capture, response = replay(smollm2, "tokenizer_info")
    for key in ("bos_token", "eos_token", "added_tokens_decoder", "chat_template", "vocab_size"):
        assert response.json()[key] == capture["response"][key]
