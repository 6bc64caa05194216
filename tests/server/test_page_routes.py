"""The routes that the page calls."""

import json
import random
import re

import pytest

from tests.chat.helpers import TOOL, calls, result, says
from tests.engines.replay import events
from tests.engines.serving import replayed
from tests.serving import serve
from tests.support import data, folder, load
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


HI = [says("user", "Hi")]
PREFILL = [*HI, says("assistant", "Once")]
THINKING = {"type": "enabled", "budget_tokens": 1024}
BASH = {"type": "bash_20250124", "name": "bash"}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
OWN_TOOL = {"name": "look_up", "input_schema": SCHEMA}
USE = {"type": "tool_use", "id": "a", "name": "look_up", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "A bird."}


@pytest.mark.parametrize(
    ("protocol", "fields"),
    [
        ("chat", {"tools": [TOOL], "thinking": THINKING}),
        ("chat", {"tools": [TOOL], "system": "Be brief.", "output_config": {"effort": "low"}}),
        ("chat", {"tools": [TOOL], "stop_sequences": ["a"], "model": "claude-opus-4"}),
        ("chat", {"tools": [TOOL["function"]], "system": "Be brief."}),
        ("chat", {"tools": [{"type": "custom", "custom": {"name": "run"}}], "system": "A"}),
        ("chat", {"messages": CHAT, "system": "Be brief."}),
        ("chat", {"messages": PREFILL, "thinking": False}),
        ("chat", {"messages": PREFILL, "stop_sequences": ["a"]}),
        ("messages", {"tools": [BASH]}),
        ("messages", {"tools": [SEARCH], "n": 1, "user": "a"}),
        ("messages", {"tools": [{"type": "mcp_toolset", "mcp_server_name": "birds"}]}),
        ("messages", {"tools": [OWN_TOOL], "reasoning_effort": "low", "stream_options": {}}),
        ("messages", {"system": [{"type": "text", "text": "Be brief.", "colour": "red"}]}),
        ("messages", {"messages": [*HI, says("assistant", [USE]), says("user", [RESULT])]}),
        ("messages", {"messages": PREFILL, "tool_choice": {"type": "auto"}}),
        ("messages", {"messages": PREFILL, "thinking": THINKING | {"display": "omitted"}}),
        ("messages", {"messages": PREFILL, "model": "claude-opus-4"}),
        ("responses", {"input": "Hello", "max_output_tokens": 9, "tools": [], "include": []}),
    ],
    ids=range(18),
)
def test_a_body_with_signs_of_two_protocols_gets_its_own_routes_ids(qwen3, protocol, fields):
    body = {"messages": HI, **fields}
    rendered = qwen3.post(BODIES[protocol][0], json=body | {"model": None}).json()
    shown = view(qwen3, body)
    assert (shown["protocol"], shown["tokens"]["ids"]) == (protocol, rendered["token_ids"])


def test_a_list_of_response_items_is_read_as_their_input(qwen3):
    call = {"type": "function_call", "call_id": "a", "name": "look_up", "arguments": "{}"}
    items = [*HI, call, {"type": "function_call_output", "call_id": "a", "output": "A bird."}]
    rendered = qwen3.post("/v1/responses/render", json={"input": items}).json()
    assert view(qwen3, items)["tokens"]["ids"] == rendered["token_ids"]


def test_a_close_rival_is_named_only_if_its_prompt_differs(qwen3):
    count = qwen3.post("/v1/messages/count_tokens", json={"messages": PREFILL}).json()
    assert view(qwen3, PREFILL)["rival"] == {"protocol": "messages", "count": count["input_tokens"]}
    assert view(qwen3, HI)["rival"] is None
    assert view(qwen3, PREFILL, protocol="chat")["rival"] is None
    # The other reading would ignore `n`.
    assert view(qwen3, {"messages": HI, "n": 1, "system": "A"})["left_out"] == [
        "Fields that are ignored: system."
    ]


@pytest.mark.parametrize(
    ("fields", "sentence"),
    [
        ({"tools": [TOOL], "system": "A", "größe": 1}, "ignored: system, größe."),
        ({"messages": [says("user", "Hi", colour="red")]}, "ignored: messages.colour."),
        (dict.fromkeys(map(str, range(99)), 1), ", and perhaps more."),
        ({"tools": [SEARCH]}, "Tools that are left out: web_search."),
        ({"tools": [BASH, OWN_TOOL | {"defer_loading": True}]}, "not shown here: look_up."),
        ({"tools": [TOOL], "tool_choice": "none", "echo": True}, "other servers honour: echo."),
        ({"messages": [*HI, calls(), result([{"type": "input_audio"}])]}, "sent: input_audio."),
        ({"messages": PREFILL + HI, "max_prompt_tokens": 12, "overflow": "drop_oldest"}, ": 1, 2."),
        ({"truncate_prompt_tokens": 3}, "truncate_prompt_tokens."),
    ],
    ids=range(9),
)
def test_all_that_a_prompt_lacks_is_named(qwen3, fields, sentence):
    assert view(qwen3, {"messages": HI, **fields})["left_out"][-1].endswith(sentence)


def test_old_reasoning_that_the_template_removes_is_named(qwen3):
    chat = [*HI, says("assistant", "Hello", reasoning="Hm"), *HI]
    assert view(qwen3, chat)["tokens"]["incomplete"] == [1]
    assert view(qwen3, CHAT)["tokens"]["incomplete"] == []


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
    *_, example = Renderer(load("qwen3")).examples(chat, [TOOL])
    shown = view(qwen3, {"messages": chat, "tools": [TOOL]}, training=True, example=9)
    assert (shown["tokens"]["ids"], shown["tokens"]["mask"]) == (example.ids, example.mask)
    assert shown["left_out"] == []
    assert "nothing to train on" in view(qwen3, CHAT[:1], training=True)["error"]["message"]
    assert "needs a request with" in view(qwen3, {"prompt": "a"}, training=True)["error"]["message"]


def test_each_example_of_a_conversation_can_be_shown(qwen3):
    chat = [*HI, says("assistant", "Hello", reasoning="Hm")] * 3
    examples = Renderer(load("qwen3")).examples(chat)
    assert len(examples) == 3
    for index, example in enumerate(examples):
        shown = view(qwen3, chat, training=True, example=index)
        tokens = shown["tokens"]
        assert (tokens["ids"], tokens["mask"]) == (example.ids, example.mask)
        assert len(tokens["messages"]) == 2 * index + 2
        line = {"count": len(example.ids), "trained": sum(example.mask)}
        assert shown["examples"][index] == line | {"messages": [2 * index + 1]}
    assert shown["split_causes"] == ["the template removes old reasoning"]


def episode(server, episode_id, sequence=0, **options):
    body = {"id": episode_id, "sequence": sequence}
    return server.post("/page/episode", json=body, **options).json()


def test_an_episode_is_shown_as_its_own_route_gives_it(qwen3_front):
    server, engine = qwen3_front.server, qwen3_front.engine
    path = "/episodes/on-the-page"
    server.put(path)
    assert episode(server, "on-the-page")["sequences"] == []

    def answer(messages, text):
        engine.says(text)
        reply = server.post(f"{path}/v1/chat/completions", json={"messages": messages}).json()
        return [*messages, reply["choices"][0]["message"]]

    called = answer(HI, "<think>\nHm\n</think>\n\nAn owl.")
    answer(HI, "<think>\nHm\n</think>\n\nAn owl.")
    answer(HI, "<think>\nHm\n</think>\n\nA wren.")
    plain = answer([*called, says("user", "Another.")], "A tit.")
    answer([*plain, says("user", "More.")], "A jay.")
    answer([*plain, says("user", "Stop.")], "Ok")
    sequences = server.get(path).json()["sequences"]
    assert {"retry", "template"} < {each["fork"]["cause"] for each in sequences[1:]}
    for index, sequence in enumerate(sequences):
        shown = episode(server, "on-the-page", index)
        tokens, line = shown["tokens"], shown["sequences"][index]
        assert (tokens["ids"], tokens["mask"]) == (sequence["token_ids"], sequence["mask"])
        assert (tokens["replies"], line["count"]) == (sequence["turns"], len(tokens["ids"]))
        if fork := sequence["fork"]:
            assert line["fork"].items() >= fork.items()
            for side, whole in (("own", sequence), ("other", sequences[fork["sequence"]])):
                there = whole["token_ids"][fork["position"] :][:1]
                expected = {"id": there[0], "text": load("qwen3").decode(there)} if there else None
                assert line["fork"][side] == expected
    # The template has rewritten the first reply, so only the second is kept as it was sampled.
    [kept] = tokens["inherited"]
    assert "".join(tokens["texts"][kept["start"] : kept["end"]]) == "A tit.<|im_end|>"
    assert kept["sequence"] == 3
    server.delete(path)
    assert "'on-the-page' is unknown" in episode(server, "on-the-page")["error"]["message"]


def test_an_episode_may_hold_an_id_that_only_pads_the_vocabulary(qwen3_front):
    server, padding = qwen3_front.server, load("qwen3").vocab_size + 1
    qwen3_front.engine.script = lambda body: events([9707, padding], "length")
    server.put("/episodes/padded")
    server.post("/episodes/padded/v1/chat/completions", json={"messages": HI})
    tokens = episode(server, "padded")["tokens"]
    assert (tokens["ids"][-1], tokens["texts"][-2:]) == (padding, ["Hello", ""])
    server.delete("/episodes/padded")


def test_a_server_with_no_engine_says_that_it_keeps_no_episodes(smollm2):
    assert "no episodes, since it has no engine" in episode(smollm2, "a")["error"]["message"]


@pytest.mark.extended
@pytest.mark.parametrize("flag", [("--api-server-count", "2"), ("--episode-memory-mib", "0")])
def test_a_server_names_the_flag_that_turns_its_episodes_off(flag):
    with replayed("tiny", *flag) as front:
        assert flag[0] in episode(front.server, "a")["error"]["message"]


@pytest.mark.extended
def test_an_episode_is_shown_only_to_the_key_that_opened_it():
    with replayed("tiny", "--api-key", "sesame", "--api-key", "barley") as front:
        own, other = ({"x-api-key": key} for key in ("sesame", "barley"))
        front.server.put("/episodes/a", headers=own)
        assert episode(front.server, "a", headers=own)["sequences"] == []
        assert "is unknown" in episode(front.server, "a", headers=other)["error"]["message"]


def test_bytes_that_are_no_character_are_blamed_on_their_own_token(smollm2):
    def shown(ids):
        return smollm2.post("/page/ids", json={"ids": ids}).json()["tokens"]

    # The first two make "世", and the last is "<|im_end|>".
    start, end, control = 7906, 240, 2
    tokens = shown([start, control, end, start, end, start])
    assert tokens["texts"] == ["\ufffd", "<|im_end|>", "\ufffd", "", "世", ""]
    assert tokens["broken"] == [0, 2]
    ids = [*random.Random(0).choices(range(300), k=3000), control]
    assert "".join(shown(ids)["texts"]) == load("smollm2").decode(ids)


@pytest.mark.extended
def test_a_first_token_keeps_the_space_that_decoding_drops():
    with serve(folder("phi-3")) as server:
        tokens = server.post("/page/ids", json={"ids": [29871, 15043]}).json()["tokens"]
        assert (tokens["texts"], tokens["opening"]) == ([" ", " Hello"], "")
        listed = server.post("/tokens", json={"prompt": "Hello you"}).json()["tokens"]
        assert [token["text"] for token in listed] == ["Hello", " you"]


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
