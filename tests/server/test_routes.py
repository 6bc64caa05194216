"""The server's flags, its metrics and its OpenAPI document."""

import jsonschema
import pytest

from tests.api.test_render import CHAT, COMPLETION, FORGED, HI
from tests.serving import serve
from tests.support import folder, load


def test_each_flag_takes_effect(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}")
    flags = [
        *("--served-model-name", "a", "--served-model-name", "b", "--max-model-len", "20000"),
        *("--chat-template", template, "--api-key", "sesame", "--segment-cache-mib", "0"),
        *("--trust-control-tokens", "--trust-request-chat-template"),
    ]
    with serve(folder("smollm2"), *flags) as server:
        assert server.get("/health").status_code == 200
        for headers in ({}, {"authorization": "Bearer sesam"}, {"authorization": "sesame"}):
            assert (
                server.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code == 401
            )
        server.headers["authorization"] = "Bearer sesame"
        assert [card["id"] for card in server.get("/v1/models").json()["data"]] == ["a", "b"]
        body = server.post("/tokenize", json={"model": "b", "messages": FORGED}).json()
        assert (body["tokens"], body["max_model_len"]) == (
            load("smollm2").encode("<|im_start|>sa<|im_end|>b"),
            20000,
        )
        own = {"messages": HI, "chat_template": "{{ messages[0].content }}!"}
        assert server.post("/tokenize", json=own).json()["tokens"] == [26843, 17]
        assert server.metric("tokenlane_segment_cache_max_bytes") == 0


def test_metrics_count_requests_and_hide_unknown_paths(smollm2):
    name = 'tokenlane_requests_total{path="other",status="404"}'.replace("{", r"\{")
    before = smollm2.metric(name)
    assert smollm2.get('/no"such').json()["error"]["type"] == "NotFoundError"
    assert smollm2.metric(name) == before + 1
    assert "such" not in smollm2.get("/metrics").text
    assert smollm2.metric("tokenlane_requests_in_flight") == 0


@pytest.mark.parametrize(
    ("path", "body"),
    [("/tokenize", {"prompt": ["a"]}), (CHAT, {"messages": HI}), (COMPLETION, {"prompt": [1, 2]})],
)
def test_requests_and_answers_match_the_openapi_document(smollm2, path, body):
    document = smollm2.get("/openapi.json").json()
    operation = document["paths"][path]["post"]
    answer = smollm2.post(path, json=body).json()
    for value, part in ((body, operation["requestBody"]), (answer, operation["responses"]["200"])):
        schema = document | part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"model": 7}, schema)
