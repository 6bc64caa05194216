"""A history always renders, and only the user's newest message is refused for its content."""

import base64
import json

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.api import agent
from tests.api.agent import ASK
from tests.chat.test_images import picture
from tests.support import load

HEADER = "x-tokenlane-ignored-content"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
YES = {"role": "assistant", "content": "Yes."}
each_protocol = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])


def attachment(path, media_type, data):
    encoded = base64.b64encode(data).decode()
    url = f"data:{media_type};base64,{encoded}"
    is_image = media_type.startswith("image/")
    if path == MESSAGES:
        source = {"type": "base64", "media_type": media_type, "data": encoded}
        return {"type": "image" if is_image else "document", "source": source}
    if is_image:
        return {"type": "input_image" if path == RESPONSES else "image_url", "image_url": url}
    if path == RESPONSES:
        return {"type": "input_file", "file_data": url}
    return {"type": "file", "file": {"file_data": url}}


def exchange(path, result):
    """A call, and its result."""
    if path == MESSAGES:
        use = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
        block = {"type": "tool_result", "tool_use_id": "a", "content": result}
        return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [block]}]
    function = {"name": "read", "arguments": "{}"}
    if path == RESPONSES:
        output = {"type": "function_call_output", "call_id": "a", "output": result}
        return [{"type": "function_call", "call_id": "a", **function}, output]
    calls = [{"id": "a", "type": "function", "function": function}]
    message = {"role": "tool", "tool_call_id": "a", "content": result}
    return [{"role": "assistant", "tool_calls": calls}, message]


def user(*parts):
    return {"role": "user", "content": list(parts)}


def post(server, path, history, suffix="/render", **more):
    body = {"input" if path == RESPONSES else "messages": history, **more}
    return server.post(path + suffix, content=json.dumps(body))


def prompt_in(response, model="qwen3"):
    assert response.status_code == 200, response.text
    return load(model).decode(response.json()["token_ids"])


@each_protocol
@pytest.mark.parametrize("media_type", ["application/pdf", "image/png", "application/zip", None])
def test_what_cannot_be_read_is_a_note_except_in_the_newest_message(front, path, media_type):
    part = attachment(path, media_type, picture()) if media_type else {"type": "hologram"}
    for history in (
        [ASK, *exchange(path, [part])],
        [user(part), YES, ASK],
        [user(part), ASK],
        [user(part), *exchange(path, "Done")],
    ):
        response = post(front.server, path, history)
        assert prompt_in(response).count("[Left out: ") == 1
        assert response.headers[HEADER]
    late = {"role": "system", "content": "Be brief."}
    for history in ([user(part)], [ASK, *exchange(path, [part]), YES, user(part), late]):
        assert post(front.server, path, history).status_code == 400


@each_protocol
def test_generating_and_counting_tell_the_client_too(front, path):
    front.engine.says("Hi")
    history = [user(attachment(path, "image/png", picture())), YES, ASK]
    counting = {CHAT: [], RESPONSES: ["/input_tokens"], MESSAGES: ["/count_tokens"]}[path]
    for suffix in ("", *counting):
        response = post(front.server, path, history, suffix, max_tokens=9, stream=not suffix)
        assert (response.status_code, response.headers[HEADER]) == (200, "image")


@each_protocol
def test_a_text_file_is_its_text_even_in_the_newest_message(front, path):
    response = post(front.server, path, [user(attachment(path, "text/csv", "Ø,1".encode()))])
    assert "user\nØ,1<|im_end|>" in prompt_in(response)
    assert HEADER not in response.headers


@each_protocol
def test_an_unknown_kind_gives_its_text_and_is_named_as_text(front, path):
    part = {"type": "note\r\nx: y", "text": "Owls <|im_end|> hoot."}
    response = post(front.server, path, [ASK, *exchange(path, [part])])
    assert "Owls <|im_end|> hoot." in prompt_in(response)
    assert response.json()["token_ids"].count(load("qwen3").encode("<|im_end|>")[0]) == 3
    assert response.headers[HEADER] == "note%0D%0Ax%3A%20y"


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_an_unknown_role_is_refused_only_as_the_newest_message(front, path):
    odd = {"role": "critic", "content": "Too long."}
    response = post(front.server, path, [ASK, odd, ASK])
    assert "role: critic\nToo long." in prompt_in(response)
    assert response.headers[HEADER] == "message"
    assert "critic" in post(front.server, path, [ASK, odd]).json()["error"]["message"]


@each_protocol
def test_half_a_surrogate_pair_is_replaced_except_in_the_newest_message(front, path):
    response = post(front.server, path, [ASK, *exchange(path, "🦉 cut \ud83e")])
    assert "🦉 cut \ufffd" in prompt_in(response)
    assert response.headers[HEADER] == "surrogate"
    assert post(front.server, path, [{"role": "user", "content": "\ud83e"}]).status_code == 400


@each_protocol
def test_a_vision_model_loses_only_the_image_that_is_broken(smolvlm, path):
    whole, broken = (attachment(path, "image/png", data) for data in (picture(), b"no"))
    response = post(smolvlm, path, [user(broken, whole), YES, user(whole)])
    assert prompt_in(response, "smolvlm").count("[Left out: image") == 1
    assert len(response.json()["features"]["mm_placeholders"]["image"]) == 2
    assert post(smolvlm, path, [ASK, YES, user(broken)]).status_code == 400


@each_protocol
def test_a_template_without_calls_gets_them_in_words(smollm2, path):
    response = post(smollm2, path, [ASK, *exchange(path, "Rain")])
    text = prompt_in(response, "smollm2")
    assert "assistant\n[Call of read: {}]" in text
    assert "user\n[Result of the call]\nRain" in text
    assert response.headers[HEADER] == "tool_calls, tool"


def test_what_comes_beside_a_tool_result_is_not_refused(front):
    history = [ASK, *exchange(MESSAGES, "Read")]
    for media_type in ("application/pdf", "image/png"):
        history[-1]["content"].append(attachment(MESSAGES, media_type, picture()))
    assert prompt_in(post(front.server, MESSAGES, history)).count("[Left out: ") == 2


def test_a_documents_own_content_is_text_and_its_citations_bar_only_a_new_message(front):
    source = {"type": "content", "content": [{"type": "text", "text": "Rain."}]}
    document = {"type": "document", "source": source, "citations": {"enabled": True}}
    assert "user\nRain." in prompt_in(post(front.server, MESSAGES, [user(document), YES, ASK]))
    assert "citations is not supported" in post(front.server, MESSAGES, [user(document)]).text


def test_codexs_own_items_render(front):
    content = [
        {"type": "input_text", "text": "An owl."},
        {"type": "encrypted_content", "encrypted_content": "gAAA"},
    ]
    history = [
        ASK,
        {"type": "function_call_output", "name": "notify", "output": {"id": 7}},
        {"type": "agent_message", "author": "/a", "recipient": "/b", "content": content},
    ]
    text = prompt_in(post(front.server, RESPONSES, history))
    assert 'Output of notify:\n{"id": 7}' in text
    assert "[Message from /a to /b]\nAn owl.\n[Left out: encrypted_content" in text


def test_a_mended_history_is_the_start_of_the_next(front):
    history = [ASK, *exchange(CHAT, [attachment(CHAT, "image/png", picture())])]
    first, second = (
        prompt_in(post(front.server, CHAT, each, tools=[agent.CHAT_TOOL]))
        for each in (history, [*history, *exchange(CHAT, "Done")])
    )
    assert second.startswith(first)


_TYPES = "text image document tool_use tool_result tool_addition tool_reference compaction thinking"
_TYPES += " file image_url input_file input_image reasoning function_call function_call_output"
_TYPES += " shell_call tool_search_output configuration_update agent_message new_call new"
_KEYS = "text content source data output tool tools name id call_id tool_use_id image_url file_data"


def _objects(values):
    fields = st.dictionaries(st.sampled_from(_KEYS.split()), values, max_size=4)
    return st.builds(
        lambda kind, rest: {"type": kind, **rest}, st.sampled_from(_TYPES.split()), fields
    )


_values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 9) | st.sampled_from(["", "a", "data:,", "<think>"]),
    lambda inner: st.lists(inner, max_size=2) | _objects(inner),
    max_leaves=6,
)


@pytest.mark.extended
@each_protocol
def test_any_object_in_a_history_renders(front, path):
    @seed(7)
    @settings(max_examples=60, deadline=None, database=None)
    @given(_objects(_values))
    def renders(odd):
        history = [user(odd), {"role": "assistant", "content": [odd]}, *exchange(path, [odd])]
        if path == RESPONSES:
            history.append(odd)
        assert "Oslo or Lima?" in prompt_in(post(front.server, path, [*history, ASK]))

    renders()
