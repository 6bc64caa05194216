"""The routes that the page calls."""

import json
import re

import pytest

from tests.chat.helpers import TOOL, calls, result, says
from tests.serving import serve
from tests.support import data, load
from tokenlane import Renderer

CHAT = [says("user", "What is an owl?"), calls(), result("A bird."), says("user", "Thanks.")]
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}}
# For each protocol, its render route and a body.
BODIES = {
    "chat": (
        "/v1/chat/completions/render",
        {"messages": CHAT, "tools": [TOOL], "chat_template_kwargs": {"enable_thinking": False}},
    ),
    "completions": ("/v1/completions/render", {"prompt": "a\r\nb\rc"}),
    "responses": ("/v1/responses/render", {"instructions": "Be brief.", "input": "Hi"}),
    "messages": (
        "/v1/messages/render",
        {"messages": CHAT[:1], "tools": [{"name": "look_up", "input_schema": SCHEMA}]},
    ),
}


def view(server, body, route="request", **fields):
    text = body if isinstance(body, str) else json.dumps(body)
    return server.post(f"/page/{route}", json={"body": text, **fields}).json()


def test_tokens_gives_text_bytes_and_the_control_flag(smollm2):
    body = smollm2.post("/tokens", json={"prompt": "世<|im_end|>"}).json()
    assert body["tokens"] == [
        {"id": 7906, "text": "", "bytes": "e4 b8", "control": False},
        {"id": 240, "text": "世", "bytes": "96", "control": False},
        {"id": 2, "text": "<|im_end|>", "bytes": b"<|im_end|>".hex(" "), "control": True},
    ]


def test_tokens_counts_all_but_lists_a_bounded_number(smollm2):
    body = smollm2.post("/tokens", json={"prompt": " a" * 30_000}).json()
    assert (body["count"], len(body["tokens"])) == (30_000, 20_000)


def test_the_page_serves_its_own_files_and_no_others(smollm2):
    page = smollm2.get("/")
    assert "script-src 'self'" in page.headers["content-security-policy"]
    paths = re.findall(r'"(static/.*?)"', page.text)
    assert {"static/app.js", "static/page.css"} <= set(paths)
    for path in paths:
        assert smollm2.get(f"/{path}").headers["content-type"].startswith(("text/css", "text/java"))
    assert smollm2.get("/static/..%2Froutes.py").status_code == 404


@pytest.mark.parametrize("protocol", BODIES)
def test_a_body_gives_the_ids_of_its_render_route_whatever_its_model(qwen3, protocol):
    route, body = BODIES[protocol]
    rendered = qwen3.post(route, json=body).json()
    expected = (rendered[0] if protocol == "completions" else rendered)["token_ids"]
    shown = view(qwen3, body | {"model": "gpt-5"})
    assert (shown["protocol"], shown["tokens"]["ids"]) == (protocol, expected)
    assert "".join(shown["tokens"]["texts"]) == load("qwen3").decode(expected)


def test_a_body_is_read_as_typed_and_by_the_protocol_that_is_chosen(qwen3):
    prefill = json.dumps([says("user", "Hi"), says("assistant", "Once")])
    assert view(qwen3, "\ufeff" + prefill)["tokens"]["texts"][-2:] == ["assistant", "\n"]
    assert view(qwen3, prefill, protocol="messages")["tokens"]["texts"][-1] == "Once"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n  {"role": "user", "content": "Hi",}]', r"line 2, column 3[56].*Remove the comma"),
        ("[{'role': 'user'}]", "line 1, column 3, near `\\[{'role.*double quotes"),
        ('{"messages": [],\n\n "tools": None}', "line 3, column 11.*Write null"),
        ('[{"role": "user', "column 11.*Unterminated string\\.$"),
        ("7", "in braces"),
        ("{}", '"messages", "input" or "prompt"'),
        ("[" * 100_000, "nested too deeply"),
        ('{"messages": [], "n": NaN}', "not valid"),
    ],
    ids=range(8),
)
def test_a_body_that_cannot_be_read_names_the_place_and_the_cause(smollm2, text, cause):
    assert re.search(cause, view(smollm2, text)["error"]["message"])


@pytest.mark.parametrize("prefill", [[], [says("assistant", "You are")]])
def test_each_message_has_its_share(qwen3, prefill):
    body = {"messages": CHAT + prefill, "continue_final_message": bool(prefill)}
    tokens = view(qwen3, body)["tokens"]
    pairs = list(zip(tokens["texts"], tokens["message_indices"], strict=True))
    for index, message in enumerate(body["messages"]):
        own = [text for text, owner in pairs if owner == index]
        assert (message["content"] or "look_up") in "".join(own)
        assert tokens["messages"][index] == {
            "role": message["role"],
            "preview": message["content"] or "look_up()",
            "count": len(own),
        }


def test_dropped_messages_keep_their_places(smollm2):
    chat = [says("user", "a " * 50), says("assistant", "b"), says("user", "c")]
    body = {"messages": chat, "max_prompt_tokens": 45, "overflow": "drop_oldest"}
    shares = view(smollm2, body)["tokens"]["messages"]
    found = [(share["role"], share["count"]) for share in shares]
    assert found == [("dropped", 0), ("dropped", 0), ("user", 1)]


def test_a_truncated_prompt_is_shown_as_it_is_sent_and_without_shares(smollm2):
    tokens = view(smollm2, {"messages": CHAT[:1], "truncate_prompt_tokens": 3})["tokens"]
    assert (len(tokens["ids"]), tokens["messages"]) == (3, [])


def test_a_request_that_would_be_refused_is_shown_whole_with_the_reason(smollm2):
    shown = view(smollm2, {"prompt": " a" * 9000})
    assert len(shown["tokens"]["ids"]) == 9000
    assert "prompt is too long" in shown["refusal"]
    assert "max_tokens is 9000" in view(smollm2, {"prompt": "a", "max_tokens": 9000})["refusal"]


def test_the_training_mask_is_the_librarys(qwen3):
    chat = [*CHAT[:3], says("assistant", "No.") | {"weight": 0}, CHAT[3], says("assistant", "Ok")]
    example = Renderer(load("qwen3")).example(chat, [TOOL])
    tokens = view(qwen3, {"messages": chat, "tools": [TOOL]}, training=True)["tokens"]
    assert (tokens["ids"], tokens["mask"]) == (example.ids, example.mask)
    assert "nothing to train on" in view(qwen3, CHAT[:1], training=True)["error"]["message"]
    assert "needs a request with" in view(qwen3, {"prompt": "a"}, training=True)["error"]["message"]


def test_an_output_is_read_after_its_own_prompt(qwen3):
    output = '<think>\nHm\n</think>\n\nOk\n<tool_call>\n{"name": "look_up", "arguments": {}}'
    for tools in ([TOOL], None):
        body = {"messages": CHAT[:1], "tools": tools}
        shown = view(qwen3, body, "output", output=f"{output}<|im_end|>more")
        reply, message = shown["reply"], shown["reply"]["message"]
        assert (message["reasoning"], message["content"]) == ("Hm", "Ok")
        assert message["tool_calls"][0]["function"] == {"name": "look_up", "arguments": "{}"}
        assert reply["count"] == len(shown["tokens"]["ids"]) - 1
        assert reply["lacks_tools"] == (not tools)


def test_characters_without_a_shape_are_named(smollm2):
    answer = smollm2.post("/page/text", json={"text": "a b\u200b\u00a0\ufe0f\r\x01é"}).json()
    assert sorted(answer["tokens"]["invisible"].values()) == [
        "U+0001 CONTROL CHARACTER",
        "U+000D CARRIAGE RETURN",
        "U+00A0 NO-BREAK SPACE",
        "U+200B ZERO WIDTH SPACE",
        "U+FE0F VARIATION SELECTOR-16",
    ]


def test_an_id_outside_the_vocabulary_is_named(smollm2):
    answer = smollm2.post("/page/ids", json={"ids": [1, 99_999]}).json()
    assert "ids[1]" in answer["error"]["message"]


@pytest.mark.extended
def test_an_added_token_of_spaces_is_no_control_token():
    """Pythia's vocabulary has such tokens. This server's pool is in other processes, too."""
    neox = data("gguf", "ggml-vocab-gpt-neox.gguf")
    with serve(
        neox, "--chat-template", "{{ messages[0].content }}", "--tokenizer-pool-type", "process"
    ) as server:
        tokens = view(server, [says("user", "a      b")])["tokens"]
        assert (tokens["texts"], tokens["control_ids"]) == (["a", "      ", "b"], [])
        assert tokens["messages"][0]["count"] == 3
        assert server.post("/page/ids", json={"ids": [0]}).json()["tokens"]["control_ids"] == [0]


@pytest.mark.parametrize("protocol", BODIES)
def test_sending_a_body_streams_one_reply_to_the_prompt_that_was_shown(qwen3_front, protocol):
    server, engine = qwen3_front.server, qwen3_front.engine
    ids = engine.says("Hello there")
    _, body = BODIES[protocol]
    text = json.dumps(body | {"model": "gpt-5", "n": 2})
    lines = server.post("/page/send", json={"body": text}).text.split("\n\n")
    choices = [json.loads(line[6:])["choices"][0] for line in lines[:-2]]
    texts = [each.get("text") or each.get("delta", {}).get("content") for each in choices]
    assert "".join(filter(None, texts)) == "Hello there"
    assert [token_id for each in choices for token_id in each["token_ids"]] == ids
    assert engine.bodies[-1]["prompt"] == view(server, text)["tokens"]["ids"]
