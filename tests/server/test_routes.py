"""The server's flags, its keys, its metrics and its OpenAPI document."""

import jsonschema
import pytest

from tests.api.test_render import CHAT, COMPLETION, FORGED, HI
from tests.serving import serve
from tests.support import folder, load

KEY = {"authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def with_flags(tmp_path_factory):
    template = tmp_path_factory.mktemp("flags") / "template.jinja"
    template.write_text("{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}")
    flags = [
        *("--served-model-name", "a", "--served-model-name", "b", "--max-model-len", "20000"),
        *("--api-key", "sesame", "--api-key", "barley"),
        *("--chat-template", template, "--segment-cache-mib", "0"),
        *("--trust-control-tokens", "--trust-request-chat-template"),
    ]
    with serve(folder("smollm2"), *flags) as server:
        yield server


def test_each_flag_takes_effect(with_flags):
    def tokenize(**body):
        return with_flags.post("/tokenize", json=body, headers=KEY).json()

    cards = with_flags.get("/v1/models", headers=KEY).json()["data"]
    assert [card["id"] for card in cards] == ["a", "b"]
    answer = tokenize(model="b", messages=FORGED)
    assert answer["tokens"] == load("smollm2").encode("<|im_start|>sa<|im_end|>b")
    assert answer["max_model_len"] == 20000
    own_template = "{{ messages[0].content }}!"
    assert tokenize(messages=HI, chat_template=own_template)["tokens"] == [26843, 17]
    metrics = with_flags.get("/metrics", headers=KEY).text
    assert 'tokenlane_segment_cache_max_bytes{model_name="a"} 0.0' in metrics


@pytest.mark.parametrize("key", ["", "Bearer sesam", "sesame"])
def test_a_missing_or_wrong_key_is_refused(with_flags, key):
    headers = {"authorization": key} if key else {}
    assert with_flags.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code == 401


def test_health_and_the_pages_files_need_no_key_but_its_routes_do(with_flags):
    for path in ("/health", "/static/app.js"):
        assert with_flags.get(path).status_code == 200
    for route in ("text", "ids", "request", "output", "send", "episode"):
        assert with_flags.post(f"/page/{route}", json={}).status_code == 401


def test_any_of_the_servers_keys_works_in_either_header(with_flags, anthropic):
    def count(**key):
        client = anthropic.Anthropic(base_url=str(with_flags.base_url), **key)
        return client.messages.count_tokens(model="a", messages=HI).input_tokens

    assert count(api_key="sesame") == count(auth_token="barley") == 2
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        count(api_key="rye")


def test_metrics_count_requests_and_hide_unknown_paths(smollm2):
    name = 'tokenlane_requests_total{.*path="other",status="404"}'.replace("{", r"\{")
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
