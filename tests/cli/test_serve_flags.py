"""What is typed after `serve`, or set in a variable, reaches the server."""

import pytest

from tests.cli.command import call
from tests.serving import serve
from tests.support import folder

JSON_FLAGS = [
    "--default-chat-template-kwargs",
    "--override-generation-config",
    "--tokenizer-pool-extra-config",
]


def test_variables_and_repeated_flags_are_read(monkeypatch):
    monkeypatch.setenv("TOKENLANE_API_KEY", "two words")
    monkeypatch.setenv("TOKENLANE_MAX_MODEL_LEN", "77")
    names = ["--served-model-name", "a", "--served-model-name", "b"]
    with serve(folder("gpt2"), *names, "--root-path", "llm/") as server:
        assert server.get("/v1/models", headers={"x-api-key": "two"}).status_code == 401
        models = server.get("/llm/v1/models", headers={"x-api-key": "two words"}).json()["data"]
    assert [(model["id"], model["max_model_len"]) for model in models] == [("a", 77), ("b", 77)]


@pytest.mark.parametrize("flag", JSON_FLAGS)
@pytest.mark.parametrize("value", ["[1]", "{", "[" * 100_000], ids=["list", "cut", "deep"])
def test_a_flag_that_holds_no_json_object_is_named(flag, value):
    done = call("serve", folder("gpt2"), flag, value)
    assert done.returncode == 1
    assert done.stderr.decode().startswith(f"tokenlane: {flag}: It must be a JSON object")


@pytest.mark.parametrize(
    "flags", [["--engine-url", "http://127.0.0.1:1"], ["--skip-tokenizer-init"]]
)
def test_an_engines_flags_need_an_engine(flags):
    assert f"{flags[0]} needs --engine" in call("serve", folder("gpt2"), *flags).stderr.decode()
