"""What each kind of block, item and tool of the `anthropic` and `openai` packages becomes."""

import pytest

from tests.api.agent import ASK
from tests.api.kinds import filled, kinds_at
from tests.api.vendor_types import fields_of
from tests.support import load

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
NOTE = "[Left out: "


def call(name):
    return f'<tool_call>\n{{"name": "{name}"'


def tool(name):
    return f'"function": {{"name": "{name}"'


# For each type: a text that the prompt then has, and whether a header tells the client of it.
# None stands for a prompt that has nothing of it.
BLOCKS = {
    "text": ("the text", False),
    "image": (NOTE + "image", True),
    "document": (NOTE + "document", True),
    "search_result": ("the text\nsource: the source\ntitle: the title", False),
    "thinking": ("<think>\nthe thinking", False),
    "redacted_thinking": (None, True),
    "tool_use": (call("the name"), False),
    "tool_result": ("<tool_response>\nthe text", False),
    "server_tool_use": ("<tool_call>", False),
    "web_search_tool_result": ("title: the title\nurl: the url", True),
    "web_fetch_tool_result": ("url: the url", True),
    "advisor_tool_result": ("the text", False),
    "code_execution_tool_result": ("stdout: the stdout", True),
    "bash_code_execution_tool_result": ("stdout: the stdout", True),
    "text_editor_code_execution_tool_result": ("<tool_response>\nthe content", False),
    "tool_search_tool_result": ("The tool the tool_name is not available", False),
    "tool_reference": ("The tool the tool_name is not available", False),
    "browser_state": ("title: the title\nurl: the url", False),
    "mcp_tool_use": (call("the server_name__the name"), False),
    "mcp_tool_result": ("the text\n</tool_response>", False),
    "mcp_tool_listing": (None, True),
    "container_upload": (NOTE + "container_upload", True),
    "compaction": ("the content", False),
    "tool_addition": ("The tool the name is not available", False),
    "tool_removal": (None, False),
    "fallback": (None, True),
}
ITEMS = {
    "message": ("the text", False),
    "reasoning": ("<think>\nthe text", False),
    "function_call": (call("the namespace__the name"), False),
    "function_call_output": ("<tool_response>\nthe text", False),
    "custom_tool_call": ('{"input": "the input"}', False),
    "custom_tool_call_output": ("<tool_response>\nthe text", False),
    "tool_search_call": (call("tool_search"), False),
    "tool_search_output": (tool("the name"), False),
    "additional_tools": (tool("the name"), False),
    "configuration_update": (tool("the name"), False),
    "shell_call": ('"shell", "arguments": {"commands": ["the commands"]', False),
    "shell_call_output": ("outcome: timeout\nstderr: the stderr\nstdout: the stdout", False),
    "local_shell_call": ('"local_shell", "arguments": {"command": ["the command"]', False),
    "local_shell_call_output": ("<tool_response>\nthe output", False),
    "apply_patch_call": ('"apply_patch", "arguments": {"diff": "the diff"', False),
    "apply_patch_call_output": ("<tool_response>\nthe output", False),
    "web_search_call": ("snippet: the snippet", True),
    "file_search_call": ("filename: the filename", True),
    "code_interpreter_call": ("logs: the logs", True),
    "image_generation_call": (call("image_generation"), True),
    "computer_call": (call("computer"), True),
    "computer_call_output": (NOTE + "image", True),
    "clock_call": (call("clock"), True),
    "clock_call_output": ("<tool_response>\nthe output", True),
    "video_metadata_call": (call("video_metadata"), True),
    "video_metadata_call_output": ("has_audio: true", True),
    "video_read_call": (call("video_read"), True),
    "video_read_call_output": (NOTE + "image", True),
    "program": ('{"code": "the code"}', True),
    "program_output": ("result: the result", True),
    "mcp_call": (call("the server_label__the name"), True),
    "mcp_list_tools": ("description: the description", True),
    "mcp_approval_request": ("name: the name", True),
    "mcp_approval_response": ("approve: true", True),
    "reasoning_deadline": ("deadline: the deadline", True),
    "current_time_reminder": ("current_time: the current_time", True),
    "compaction": (NOTE + "encrypted_content", True),
    "compaction_trigger": (NOTE + "compaction_trigger", True),
    "item_reference": (NOTE + "item_reference", True),
}
PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), ("the text", False)),
    **dict.fromkeys(("file", "input_file"), ("the filename\n\nthe file_data", False)),
    **dict.fromkeys(("image_url", "input_image", "computer_screenshot"), (NOTE + "image", True)),
    "reasoning_text": ("the text", True),
    "refusal": ("the refusal", False),
    "input_audio": (NOTE + "input_audio", True),
    "input_video_reference": (NOTE + "input_video_reference", True),
}
CHAT_MESSAGES = {
    **dict.fromkeys(("system", "developer", "user"), ("the text", False)),
    "assistant": (NOTE + "audio", True),
    "tool": ("<tool_response>\nthe text", False),
    "function": ("<tool_response>\nthe content", False),
}
CHAT_CALLS = {"function": (call("the name"), False), "custom": ('{"input": "the input"}', False)}
# A type of Anthropic's stands here without its date. Any other tool is left out, and named.
TOOLS = {
    **dict.fromkeys(("function", "custom"), ("the description", False)),
    "namespace": (tool("the name__the name"), False),
    "text_editor": ('"old_str"', False),
    **{
        name: (tool(name), False)
        for name in ("shell", "local_shell", "apply_patch", "bash", "memory", "wait")
    },
}


def as_result(part):
    return {"type": "function_call_output", "call_id": "a", "output": [part]}


def in_result(block):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    return {"role": "user", "content": [result]}


def in_turn(block):
    return {"role": "assistant", "content": [block, {"type": "text", "text": "Yes."}]}


def sent(front, protocol, history, **body):
    key = "input" if protocol == "responses" else "messages"
    response = front.server.post(f"{PATHS[protocol]}/render", json={key: history, **body})
    assert response.status_code == 200, (history, body, response.text)
    headers = [f"x-tokenlane-ignored-{kind}" in response.headers for kind in ("content", "tools")]
    return load("qwen3").decode(response.json()["token_ids"]), any(headers)


def check(outcome, expected, kind):
    (prompt, is_named), (text, should_be_named) = outcome, expected
    assert text in prompt if text else "the " not in prompt, (kind, prompt)
    assert is_named == should_be_named, kind


@pytest.mark.parametrize(
    ("protocol", "path", "place", "table"),
    [
        ("messages", ("messages", "content"), in_turn, BLOCKS),
        ("responses", ("input",), lambda item: item, ITEMS),
        ("responses", ("input", "content"), as_result, PARTS),
        ("responses", ("input", "output"), as_result, PARTS),
        ("chat", ("messages",), lambda message: message, CHAT_MESSAGES),
        ("chat", ("messages", "content"), lambda part: {"role": "tool", "content": [part]}, PARTS),
        (
            "chat",
            ("messages", "tool_calls"),
            lambda call: {"role": "assistant", "tool_calls": [call]},
            CHAT_CALLS,
        ),
    ],
)
def test_each_kind_in_a_history_renders(front, protocol, path, place, table):
    objects = [filled(kind) for kind in kinds_at(protocol, *path)]
    assert objects
    for given in objects:
        if kind := given.get("type") or given.get("role"):
            # Qwen3 writes reasoning only after the user's last message.
            ends = {"thinking": [], "reasoning": [{"role": "assistant", "content": "Yes."}]}
            history = [ASK, place(given), *ends.get(kind, [ASK])]
            check(sent(front, protocol, history), table[kind], kind)


def test_each_block_of_a_tool_result_renders(front):
    blocks = kinds_at("messages", "messages", "content")
    [result] = [kind for kind in blocks if kind.__name__ == "BetaToolResultBlockParam"]
    [content] = [field for field in fields_of(result) if field.name == "content"]
    for kind, _ in content.classes():
        block = filled(kind)
        check(sent(front, "messages", [ASK, in_result(block)]), BLOCKS[block["type"]], kind)


@pytest.mark.parametrize("protocol", PATHS)
def test_each_kind_of_tool_is_offered_or_named(front, protocol):
    for kind in kinds_at(protocol, "tools"):
        given = filled(kind)
        expected = TOOLS.get(given["type"].partition("_20")[0], (None, True))
        check(sent(front, protocol, [ASK], tools=[given]), expected, kind)
