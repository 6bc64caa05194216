"""No answer and no log shows where the engine is, or its key."""

import json

import pytest

from tests.cli.command import call
from tests.engines.replay import ReplayEngine, event
from tests.engines.serving import QUESTION, free_port
from tests.serving import serve
from tests.support import folder, load
from tokenlane.engines.redaction import Redactor

TOKEN = "sk/0123456789"
KEY = {"x-api-key": "sesame"}
INDISCREET = ("--engine", "tests.generation.custom_engines:Indiscreet", "--engine-api-key", TOKEN)
REQUESTS = {
    "/v1/chat/completions": {"messages": QUESTION},
    "/v1/messages": {"messages": QUESTION, "max_tokens": 99},
    "/v1/responses": {"input": "Hi"},
    "/v1/embeddings": {"input": "Hi"},
}


def all_that_is_said(server):
    answers = [
        server.get(path, headers=key) for path in ("/ready", "/metrics") for key in ({}, KEY)
    ]
    for path, body in REQUESTS.items():
        for stream in (False, True):
            answers.append(server.post(path, json=body | {"stream": stream}, headers=KEY))
    return "".join(answer.text for answer in answers) + server.log.read_text().partition("\n")[2]


@pytest.mark.extended
def test_an_engine_that_repeats_its_address_and_key_is_not_quoted():
    with ReplayEngine(load("smollm2")) as engine:
        flags = ("--engine", "vllm", "--engine-url", engine.url, "--engine-api-key", TOKEN)
        error = json.dumps({"error": {"message": f"Owls at {engine.url} lack {TOKEN}"}}).encode()
        scripts = [
            [401, b"The key sk/0123*** is wrong"],
            [400, error],
            [500, b"." * 192 + TOKEN.encode()],
            [event([504]), b"data: %b\n\n" % error],
        ]
        with serve(folder("smollm2"), *flags, "--api-key", "sesame") as server:
            said = ""
            for parts in scripts:
                engine.script = lambda body, parts=parts: parts
                said += all_that_is_said(server)
            engine.die()
            said += all_that_is_said(server)
            assert "vllm" not in server.get("/ready").text
            assert "connection to vllm failed" in server.get("/ready", headers=KEY).text
            assert server.log.read_text().count("/ready fails") == 1
    assert "Owls at [hidden] lack [hidden]" in said
    for secret in ("sk/0", "127.0.0.1", f":{engine.port}", "sesame"):
        assert secret not in said


@pytest.mark.extended
def test_nor_is_a_users_class():
    url = "grpc://wren:hunter2@gpu-7.test:99"
    with serve(folder("smollm2"), *INDISCREET, "--engine-url", url) as server:
        said = all_that_is_said(server)
    assert "Traceback" in said
    said += call(
        "serve", folder("gpt2"), *INDISCREET, "--engine-url", f"{url}/unmade"
    ).stderr.decode()
    assert "ValueError('Cannot reach [hidden] with [hidden]')" in said
    for secret in ("sk/0", "hunter2", "gpu-7"):
        assert secret not in said


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:PORT/hunter2", "http://a:hunter2@127.0.0.1:PORT"]
)
def test_nor_does_a_start_that_fails(url):
    flags = ("--engine", "vllm", "--engine-url", url.replace("PORT", port := str(free_port())))
    said = call("serve", folder("gpt2"), "--port", 0, *flags).stderr.decode()
    assert "--engine-url" in said
    assert port not in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("Connect call failed ('fd00::7', 8000, 0, 0)", "Connect call failed [hidden]"),
        ("upstream 10.0.0.7:8000 or [fd00::7]:80 is down", "upstream [hidden] or [hidden] is down"),
        ("not valid for 'GPU'. Add gpus", "not valid for '[hidden]'. Add gpus"),
        ("No route /team/abc/x?key=s%2F1", "No route /[hidden]/x?key=[hidden]"),
        (r'{"detail": "Bearer%20sk\/0123456789"}', '{"detail": "Bearer%20[hidden]"}'),
        ("ids[1:2] exceed 8192 in 0.36.0", "ids[1:2] exceed 8192 in 0.36.0"),
    ],
)
def test_each_form_of_a_secret_is_hidden_and_the_rest_stays(text, redacted):
    assert Redactor("https://gpu:8000/team/abc/v1?key=s%2F1", TOKEN)(text) == redacted
