"""A line of `vllm serve` works as it is, or is told what to change."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.command import call
from tests.engines.serving import replayed
from tests.internals import parts_of_serve
from tests.support import folder

# With these, no tokenizer is loaded.
QUICK = ("--skip-tokenizer-init", "--engine", "vllm")
ODD_NAME = 'a"\\{b}'


def parts(*flags):
    return parts_of_serve("org/model", *QUICK, *flags)


def refusal(*flags):
    done = call("serve", "org/model", *QUICK, *flags)
    assert done.returncode == 1
    return done.stderr.decode()


@pytest.mark.extended
def test_a_moved_line_takes_effect(tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(folder("smollm2") / name)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.3, "top_p": 0.5}')
    line = [
        *("--served-model-name", ODD_NAME, "b", "--max_model_len", "2K", "--api-key", "j", "k"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--trust-remote-code"),
        *("--reasoning-parser", "qwen3", "--generation-config", "vllm", "--disable-fastapi-docs"),
        *("--override-generation-config.top_p", 0.9, "--enable-force-include-usage"),
        *("--allowed-origins", '["http://a.test"]', "--allowed-methods", '["GET"]'),
        *("--allowed-headers", '["x-a"]', "--allow-credentials"),
    ]
    with replayed("smollm2", *line, files=tmp_path) as front:
        server = front.server
        assert [server.request(way, "/ping").status_code for way in ("GET", "POST")] == [200, 200]
        assert server.get("/openapi.json").status_code == 404

        def preflight(method, header):
            asked = {"method": method, "headers": header}
            headers = {f"access-control-request-{key}": value for key, value in asked.items()}
            return server.options("/v1/models", headers=headers | {"origin": "http://a.test"})

        assert preflight("GET", "x-a").headers["access-control-allow-credentials"] == "true"
        assert preflight("GET", "x-a").is_success
        assert preflight("POST", "x-a").is_error
        assert preflight("GET", "x-b").is_error

        front.client.api_key = "k"
        cards = front.client.models.list().data
        assert [(card.id, card.max_model_len) for card in cards] == [(ODD_NAME, 2048), ("b", 2048)]
        front.engine.says("<think>Hm.</think>Paris")
        assert front.content() == "Paris"
        assert all(chunk.usage for chunk in front.chat(stream=True))
        assert [front.engine.bodies[0][name] for name in ("temperature", "top_p")] == [1, 0.9]

        families = text_string_to_metric_families(server.get("/metrics").text)
        names = {sample.labels["model_name"] for each in families for sample in each.samples}
        assert names == {ODD_NAME}
        front.engine.die()
        assert server.get("/ping").status_code == 503


@pytest.mark.parametrize(
    ("typed", "tokens"),
    [("77", 77), ("32k", 32000), ("32K", 32768), ("32.3k", 32300), ("auto", None), ("-1", None)],
)
def test_a_length_may_have_a_unit(typed, tokens, monkeypatch):
    assert parts("--max-model-len", typed).settings.max_model_len == tokens
    monkeypatch.setenv("TOKENLANE_MAX_MODEL_LEN", typed)
    assert parts().settings.max_model_len == tokens


def test_a_model_after_a_flag_is_never_taken_for_one_of_its_values(monkeypatch):
    monkeypatch.setenv("TOKENLANE_MODEL", "org/other")
    found = parts_of_serve("--api-key", "k", "org/model", *QUICK)
    assert (found.http.api_keys, found.settings.source) == (("k",), "org/model")
    found = parts_of_serve("--api-key", "j", "k", "--model=org/model", *QUICK)
    assert (found.http.api_keys, found.settings.source) == (("j", "k"), "org/model")


def test_a_list_may_be_json_in_a_variable_too(monkeypatch):
    monkeypatch.setenv("TOKENLANE_ALLOWED_ORIGINS", '["http://[::1]:80", "http://b"] http://c')
    assert parts().http.allowed_origins == ("http://[::1]:80", "http://b", "http://c")


def test_keys_after_dots_add_up_to_one_object():
    flag = "--default_chat_template_kwargs"
    dotted = [f"{flag}.b_c=false", f"{flag}.d.e", "1k", f"{flag}.f+", "x,y", f"{flag}.g", "a=b.c"]
    assert parts(flag, '{"a": 1}', *dotted).settings.template_kwargs == {
        "a": 1,
        "b_c": False,
        "d": {"e": 1000},
        "f": ["x", "y"],
        "g": "a=b.c",
    }


def test_the_line_overrides_a_config_which_overrides_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLANE_TRUST_CONTROL_TOKENS", "1")
    config = {
        "model": "org/model",
        "port": 1,
        "api_key": ["old"],
        "served-model-name": ["a", "b"],
        "trust-control-tokens": False,
        "enable-log-requests": True,
        "trust-request-chat-template": True,
        "override-generation-config": {"top_k": 3},
    }
    (tmp_path / "c.yaml").write_text("".join(f"{k}: {json.dumps(v)}\n" for k, v in config.items()))
    line = ["--port", 2, "--api-key", "new", "--no-trust-request-chat-template"]
    _, _, settings, http = parts_of_serve(*line, "--config", tmp_path / "c.yaml", *QUICK)
    assert (http.port, http.api_keys, http.logs_requests) == (2, ("new",), True)
    assert (settings.source, settings.model_names) == ("org/model", ("a", "b"))
    assert settings.generation_config == {"top_k": 3}
    assert not settings.trust_control_tokens
    assert not settings.trust_request_chat_template


@pytest.mark.parametrize("text", ["api-key: [s3cret", "- s3cret", "port: !!python/name:s3cret"])
def test_a_broken_config_is_named_and_not_quoted(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    message = refusal("--config", tmp_path / "c.yaml")
    assert "--config" in message
    assert "s3cret" not in message


def test_one_error_names_all_flags_that_must_go_and_none_of_their_values():
    flags = ["-tp", 2, "--enforce-eager", "--kv_cache_dtype=fp8", "--hf-token", "s3cret"]
    message = refusal(*flags, "--compilation-config.mode", 3, "--max-modl-len", 9)
    assert "-tp, --enforce-eager, --kv-cache-dtype, --compilation-config" in message
    assert "belongs to the engine" in message
    assert "HF_TOKEN" in message
    assert "meant to be --max-model-len" in message
    assert "s3cret" not in message


@pytest.mark.parametrize(
    "flags",
    [
        ["--engine-url", "http://127.0.0.1:1", "--engine_url=http://127.0.0.1:2"],
        ["--max-model-len", "1.5K"],
        ["--max-model-len", "1"],
        ["--allowed-origins", '["*", 1]'],
        ["--allowed-origins", '["*"'],
        ["--api-key", "--allow-unauthenticated"],
        ["--port.a", "1"],
        ["--override-generation-config", "[]", "--override-generation-config.top_k", "1"],
        ["--response-role", "user"],
        ["--enable-log-outputs"],
        ["--enable-auto-tool-choice=false"],
        ["--allow-unauthenticated=never"],
    ],
    ids=" ".join,
)
def test_what_cannot_be_honoured_is_refused_by_name(flags):
    assert flags[0].partition("=")[0].partition(".")[0] in refusal(*flags)


def test_a_value_that_asks_for_nothing_passes():
    flags = ["--response-role", "assistant", "--no-enable-log-outputs", "--disable-log-requests"]
    assert parts(*flags).http == parts().http
