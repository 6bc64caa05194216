"""For the families whose templates are not in the test data, vLLM reads a reply as we do."""

import json
import re

import pytest

from tests.reply.formats.test_vectors import tiny
from tests.reply.formats.vectors import FAMILIES
from tests.reply.replies import TOOLS, encode, run, start
from tests.support import folder

pytestmark = pytest.mark.peers

# For each format, vLLM's parser of calls and of reasoning.
PARSERS = {
    "ernie": ("ernie45", "ernie45"),
    "firefunction": ("phi4_mini_json", None),
    "function_gemma": ("functiongemma", None),
    "hunyuan": ("hunyuan_a13b", "hunyuan_a13b"),
    "hunyuan_3": ("hy_v3", "hy_v3"),
    "hunyuan_3_preview": ("hy_v3", "hy_v3"),
    "hunyuan_4": ("hy_v4", "hy_v4"),
    "internlm": ("internlm", None),
    "kimi_k3": ("kimi_k3", "kimi_k3"),
    "longcat": ("longcat", None),
    "minimax_m3": ("minimax_m3", "minimax_m3"),
    "olmo_3": ("olmo3", "olmo3"),
    "phi_4_mini": ("phi4_mini_json", None),
    "step_3": ("step3", "step3"),
}
# vLLM loses ERNIE's calls after an answer, takes only one call of InternLM's, and knows only
# one of Phi-4 mini's spellings.
REPLY = {"ernie": 1, "internlm": 1, "phi_4_mini": 1}


def vllms_tokenizer(name):
    """Its parsers look their markers up in the vocabulary."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder("smollm2"))
    text = FAMILIES[name].replies[0].text
    tokenizer.add_tokens([tiny().token(i) for i in encode(tiny(), text) if i >= 256])
    tokenizer.add_tokens(re.findall(r"</?tool_calls>|<tool_sep>", text))
    tokenizer.init_kwargs["token_suffix"] = ":opensource" if ":opensource" in text else ""
    return tokenizer


@pytest.mark.parametrize("name", PARSERS)
def test_vllm_finds_the_same_reasoning_and_calls(name):
    pytest.importorskip("vllm")
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    text = FAMILIES[name].replies[REPLY.get(name, 0)].text
    _, reasoning, calls = run(start(tiny(), name), [encode(tiny(), text)])
    tokenizer = vllms_tokenizer(name)
    request = ChatCompletionRequest(messages=[], model="m", tools=TOOLS)
    for_calls, for_reasoning = PARSERS[name]
    if for_reasoning:
        options = {"reasoning_effort": "high", "thinking": True}
        parser = ReasoningParserManager.get_reasoning_parser(for_reasoning)
        thought, text = parser(tokenizer, chat_template_kwargs=options).extract_reasoning(
            text, request
        )
        assert thought.removeprefix("<think>").strip() == reasoning == "Hm"
    parser = ToolParserManager.get_tool_parser(for_calls)(tokenizer, request.tools)
    found = [call.function for call in parser.extract_tool_calls(text, request).tool_calls]
    assert calls
    assert [(call.name, json.loads(call.arguments)) for call in found] == [
        (called, json.loads(arguments)) for called, arguments in calls
    ]
