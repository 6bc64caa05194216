"""For each known format, what its templates hold and what its models write.

Nothing here is derived from `formats/table.py`, so a wrong edit of a row cannot hide.
"""

import re
from typing import NamedTuple

ARGS = '{"s": "é", "n": 2}'
F, G = ("f", ARGS), ("g", "{}")
CALL_F, CALL_G = f'{{"name": "f", "arguments": {ARGS}}}', '{"name": "g", "arguments": {}}'
BOTH = f"{CALL_F}, {CALL_G}"
THOUGHT = "<think>\nHm\n</think>\n\n"
CHATML = "<|im_start|>assistant\n"
THINK_TURNS = [CHATML, "<｜Assistant｜>", "<|assistant|>", "<|end_of_role|>", "<sep>assistant: "]
LLAMA_TURNS = ["<|end_header_id|>\n\n", "<|header_end|>\n\n"]
DEEPSEEK_TURNS = ["<｜Assistant｜>", "<｜tool▁output▁end｜>", "<｜tool▁outputs▁end｜>"]


class Reply(NamedTuple):
    text: str
    content: str = ""
    reasoning: str = ""
    calls: tuple = (F,)
    # The ids of the calls, where the model writes them.
    call_ids: tuple = ()


class Family(NamedTuple):
    # Each entry lists strings that give a template this format, and of which none can be spared.
    # A format with no entry is known by its own markers.
    signs: list
    turn_starts: list
    # The first reply has all that the format can say. The others are its other spellings.
    replies: list
    ends: tuple = ()


def full(text, **fields):
    return Reply(text, **{"content": "Ok🦉", "reasoning": "Hm", "calls": (F, G), **fields})


def xml(tag, newline):
    pairs = f"<parameter=s>{newline}é{newline}</parameter>\n<parameter=n>{newline}2{newline}"
    return (
        f"<{tag}>\n<function=f>\n{pairs}</parameter>\n</function>\n</{tag}>\n"
        f"<{tag}>\n<function=g>\n</function>\n</{tag}>"
    )


def deepseek(*calls):
    listed = "".join(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>" for call in calls)
    return f"{listed}<｜tool▁calls▁end｜>"


def dsml(tag, space=""):
    start, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    return (
        f'{start}{tag}>\n{start}invoke name="f">\n'
        f'{start}parameter name="s" string="true">é{end}parameter>\n'
        f'{start}parameter name="n" string="false">2{end}parameter>\n'
        f"{end}invoke>\n{end}{tag}>"
    )


def kimi(*calls):
    listed = "".join(
        f"<|tool_call_begin|>{header}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
        for header, arguments in calls
    )
    return f"<|tool_calls_section_begin|>{listed}<|tool_calls_section_end|>"


def solar(call_id, name, arguments):
    header = f"<|tool_call:begin|>{call_id}<|tool_call:name|>{name}"
    return f"{header}<|tool_call:args|>{arguments}<|tool_call:end|>"


def kimi_k3(name, index, *arguments):
    pairs = "".join(
        f'<|open|>argument key="{key}" type="{kind}"<|sep|>{value}<|close|>argument<|sep|>'
        for key, kind, value in arguments
    )
    return f'<|open|>call tool="{name}" index="{index}"<|sep|>{pairs}<|close|>call<|sep|>'


def minimax_m3(text):
    return text.replace("<", "]<]minimax[>[<")


def step_3(name, pairs=""):
    invoke = f'<steptml:invoke name="{name}">\n{pairs}</steptml:invoke>'
    return f"<｜tool_call_begin｜>function<｜tool_sep｜>{invoke}<｜tool_call_end｜>\n"


def hunyuan(suffix, separator):
    text = (
        f"<think>Hm</think>Ok🦉<tool_calls>\n<tool_call>f{separator}\n{KEYS_AND_VALUES}</tool_call>\n"
        f"<tool_call>g{separator}\n</tool_call>\n</tool_calls>"
    )
    if not separator:  # Hunyuan 4 writes no newlines either.
        text = text.replace("\n", "")
    return [full(text.replace(">", f"{suffix}>"))]


KEYS_AND_VALUES = (
    "<arg_key>s</arg_key>\n<arg_value>é</arg_value>\n"
    "<arg_key>n</arg_key>\n<arg_value>2</arg_value>\n"
)
LONGCAT_THOUGHT = "<longcat_think>\nHm\n</longcat_think>\n"
FENCED_F = f"function<｜tool▁sep｜>f\n```json\n{ARGS}\n```"
FENCED_G = "function<｜tool▁sep｜>g\n```json\n{}\n```"
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
COHERE = f'[{{"tool_name": "f", "parameters": {ARGS}}}, {{"tool_name": "g", "parameters": {{}}}}]'

FAMILIES = {
    "think": Family([["<think>"], ["</think>"]], THINK_TURNS, [full(f"{THOUGHT}Ok🦉", calls=())]),
    "hermes": Family(
        [["<tool_call>", '"arguments": '], ["<tool_call>", '\\"arguments\\": ']],
        THINK_TURNS,
        [
            full(
                f"{THOUGHT}Ok🦉\n\n<tool_call>\n{CALL_F}\n</tool_call>\n"
                f"<tool_call>\n{CALL_G}\n</tool_call>"
            ),
            Reply(f'<tool_call>{{"arguments": {ARGS}, "name": "f"}}</tool_call>'),
        ],
    ),
    "qwen_xml": Family(
        [["<tool_call>", "<function=", "<parameter="]],
        THINK_TURNS,
        [
            full(f"{THOUGHT}Ok🦉\n\n" + xml("tool_call", "\n")),
            Reply("Ok\n\n<function=g>\n</function>\n</tool_call>", "Ok", calls=(G,)),
        ],
    ),
    "seed": Family(
        [],
        ["<seed:bos>assistant\n"],
        [full("<seed:think>Hm</seed:think>\nOk🦉\n\n" + xml("seed:tool_call", ""))],
    ),
    "glm": Family(
        [["<tool_call>", "<arg_key>"]],
        THINK_TURNS,
        [
            full(
                f"{THOUGHT}Ok🦉\n<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>é</arg_value>\n"
                "<arg_key>n</arg_key><arg_value>2</arg_value></tool_call>\n<tool_call>g</tool_call>"
            )
        ],
        ends=("<|observation|>", "<|user|>"),
    ),
    "deepseek_v3": Family(
        [],
        DEEPSEEK_TURNS,
        [
            full(f"{THOUGHT}Ok🦉<｜tool▁calls▁begin｜>{deepseek(FENCED_F, FENCED_G)}"),
            Reply(deepseek(FENCED_F)),
        ],
    ),
    "deepseek_v31": Family(
        [],
        DEEPSEEK_TURNS,
        [
            full(
                f"{THOUGHT}Ok🦉<｜tool▁calls▁begin｜>"
                + deepseek(f"f<｜tool▁sep｜>{ARGS}", "g<｜tool▁sep｜>{}")
            ),
            Reply(deepseek(f"f<｜tool▁sep｜>{ARGS}")),
        ],
    ),
    "dsml": Family(
        [],
        ["<｜Assistant｜>", "</function_results>\n\n"],
        [
            full(f"{THOUGHT}Ok🦉\n\n{dsml('function_calls')}", calls=(F,)),
            Reply(dsml("tool_calls")),
            Reply(dsml("calls", " ")),
        ],
    ),
    "kimi_k2": Family(
        [],
        ["<|im_middle|>"],
        [
            full(
                f"{THOUGHT}Ok🦉" + kimi(("functions.f:0", ARGS), ("functions.g:1", "{}")),
                call_ids=("functions.f:0", "functions.g:1"),
            ),
            Reply(kimi(("f:7", ARGS)), call_ids=("functions.f:7",)),
        ],
    ),
    "minimax_m2": Family(
        [],
        ["]~b]ai\n"],
        [
            full(
                f'{THOUGHT}Ok🦉\n\n<minimax:tool_call>\n<invoke name="f">\n'
                '<parameter name="s">é</parameter>\n<parameter name="n">2</parameter>\n</invoke>\n'
                '<invoke name="g">\n</invoke>\n</minimax:tool_call>'
            )
        ],
    ),
    "gemma_4": Family(
        [["<|tool_call>"]],
        ["<|turn>model\n", "<tool_response|>"],
        [
            full(
                "<|channel>thought\nHm\n<channel|>Ok🦉"
                '<|tool_call>call:f{s:<|"|>é<|"|>,n:2}<tool_call|><|tool_call>call:g{}<tool_call|>'
            )
        ],
        ends=("<turn|>", "<|tool_response>"),
    ),
    "gpt_oss": Family(
        [["<|channel|>", "<|message|>"]],
        ["<|start|>assistant"],
        [
            full(
                f"{ANALYSIS}<|channel|>commentary<|message|>Ok🦉<|end|><|start|>assistant"
                f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGS}",
                calls=(F,),
            ),
            full(f"{ANALYSIS}<|channel|>final<|message|>Ok🦉", calls=()),
            Reply(f" to=functions.f<|channel|>commentary json<|message|>{ARGS}"),
            Reply(f" to=f<|channel|>commentary json<|message|>{ARGS}"),
            Reply(f"<|channel|>analysis to=f<|message|>{ARGS}"),
            Reply(f"{ANALYSIS} to=functions.f<|channel|>commentary<|message|>{ARGS}", "", "Hm"),
            Reply(f"{ANALYSIS} to=f<|channel|>commentary<|message|>{ARGS}", "", "Hm"),
            Reply(f"{ANALYSIS}<|channel|>final", "", "Hm", ()),
            Reply(f"{ANALYSIS}<|channel|>analysis", "", "Hm", ()),
            Reply(f"{ANALYSIS}<|channel|>commentary", "", "Hm", ()),
        ],
        ends=("<|return|>", "<|call|>"),
    ),
    "mistral": Family(
        [["[TOOL_CALLS]", "[ARGS]"]],
        ["[/INST]", "[/TOOL_RESULTS]"],
        [
            full(f"[THINK]Hm[/THINK]Ok🦉[TOOL_CALLS]f[ARGS]{ARGS}[TOOL_CALLS]g[ARGS]{{}}"),
            Reply(f"[TOOL_CALLS]f[CALL_ID]abcdefgh1[ARGS]{ARGS}", call_ids=("abcdefgh1",)),
        ],
    ),
    "mistral_list": Family(
        [["[TOOL_CALLS]"]],
        ["[/INST]", "[/TOOL_RESULTS]"],
        [full(f"[THINK]Hm[/THINK]Ok🦉[TOOL_CALLS][{BOTH}]")],
    ),
    "llama_3": Family(
        [["<|start_header_id|>", '"parameters": ', "ipython"]],
        LLAMA_TURNS,
        [
            Reply(f'{{"name": "f", "parameters": {ARGS}}}; {CALL_G}', calls=(F, G)),
            Reply(f"Ok<|python_tag|>{CALL_F}", "Ok"),
            Reply('<|python_tag|>f.call(s="é", n=2)'),
        ],
        ends=("<|eom_id|>", "<|eot_id|>"),
    ),
    "python_list": Family(
        [
            ["<|tool_call_start|>"],
            ["<|tool_list_start|>"],
            ["List of tools: [", "<|im_start|>"],
            ["<|python_start|>"],
            ["[func_name1("],
        ],
        [CHATML, *LLAMA_TURNS],
        [
            full(f'{THOUGHT}Ok🦉<|tool_call_start|>[f(s="é", n=2), g()]<|tool_call_end|>'),
            Reply("<|python_start|>[f(s='é', n=2)]<|python_end|>"),
            Reply('[f(s="é", n=2)]'),
        ],
        ends=("<|eom|>", "<|eom_id|>"),
    ),
    "functionary": Family(
        [["<function=", "<|start_header_id|>"]],
        LLAMA_TURNS,
        [full(f"Ok🦉<function=f>{ARGS}</function><function=g>{{}}</function>", reasoning="")],
        ends=("<|eom_id|>", "<|eot_id|>"),
    ),
    "functionary_32": Family(
        [[">>>all", "<|start_header_id|>"]],
        ["<|end_header_id|>\n\n>>>"],
        [
            full(f"all\nOk🦉>>>f\n{ARGS}>>>g\n{{}}", reasoning=""),
            Reply(f"f\n{ARGS}>>>all\nOk", "Ok"),
        ],
        ends=("<|eom_id|>", "<|eot_id|>"),
    ),
    "gigachat": Family(
        [["<|role_sep|>", "function"]],
        ["assistant<|role_sep|>\n"],
        [
            Reply(f"Ok🦉<|message_sep|>\n\nfunction call<|role_sep|>\n{CALL_F}", "Ok🦉"),
            Reply(f"Ok<|function_call|>{CALL_F}", "Ok"),
            Reply(f"function call<|role_sep|>\n{CALL_F}"),
        ],
    ),
    "solar": Family(
        [],
        ["<|begin|>assistant"],
        [
            full(
                "<|think|>Hm<|end|><|begin|>assistant<|content|>Ok🦉<|end|><|begin|>assistant"
                f"<|tool_calls|>{solar('a1', *F)}{solar('b2', *G)}",
                call_ids=("a1", "b2"),
            ),
            Reply(
                f"<|think|>Hm<|end|><|begin|>assistant<|tool_calls|>{solar('a1', *F)}",
                reasoning="Hm",
                call_ids=("a1",),
            ),
            Reply("<|content|>Ok", "Ok", calls=()),
        ],
        ends=("<|calls|>", "<|flush|>"),
    ),
    "granite_3": Family(
        [["<|tool_call|>", "<|start_of_role|>"]],
        THINK_TURNS,
        [full(f"{THOUGHT}Ok🦉<|tool_call|>[{BOTH}]")],
    ),
    "nemotron_2": Family(
        [],
        ["<SPECIAL_11>Assistant\n"],
        [full(f"{THOUGHT}Ok🦉\n\n<TOOLCALL>[{BOTH}]</TOOLCALL>")],
    ),
    "apriel": Family(
        [["<tool_calls>", "[BEGIN FINAL RESPONSE]"]],
        ["<|begin_assistant|>\n", "<|assistant|>\n"],
        [
            full(
                "Here are my reasoning steps:\nHm\n[BEGIN FINAL RESPONSE]\nOk🦉\n"
                f"<tool_calls>[{BOTH}]</tool_calls>\n[END FINAL RESPONSE]"
            )
        ],
    ),
    "apertus": Family(
        [],
        ["<|assistant_start|>"],
        [
            full(
                "<|inner_prefix|>Hm<|inner_suffix|>Ok🦉"
                f'<|tools_prefix|>[{{"f": {ARGS}}}, {{"g": {{}}}}]<|tools_suffix|>'
            )
        ],
    ),
    "command_r7b": Family(
        [],
        ["<|CHATBOT_TOKEN|>"],
        [
            full(
                "<|START_THINKING|>Hm<|END_THINKING|><|START_RESPONSE|>Ok🦉<|END_RESPONSE|>"
                f"<|START_ACTION|>{COHERE}<|END_ACTION|>"
            )
        ],
    ),
    "command_r": Family(
        [["<|CHATBOT_TOKEN|>", "Action:", "tool_name"]],
        ["<|CHATBOT_TOKEN|>"],
        [full(f"Ok🦉\nAction:\n```json\n{COHERE}\n```", reasoning="")],
    ),
    "kimi_k3": Family(
        [],
        ['<|open|>message role="assistant"<|sep|>'],
        [
            full(
                "<|open|>think<|sep|>Hm<|close|>think<|sep|>"
                "<|open|>response<|sep|>Ok🦉<|close|>response<|sep|><|open|>tools<|sep|>"
                + kimi_k3("f", 1, ("s", "string", "é"), ("n", "number", 2))
                + kimi_k3("g", 2)
                + "<|close|>tools<|sep|><|close|>message<|sep|>"
            )
        ],
        ("<|end_of_msg|>",),
    ),
    "minimax_m3": Family(
        [],
        ["]~b]ai\n"],
        [
            full(
                "<mm:think>Hm</mm:think>Ok🦉"
                + minimax_m3(
                    '<tool_call>\n<invoke name="f"><n>2</n><a><item>é</item></a></invoke>\n'
                    '<invoke name="g"></invoke>\n</tool_call>'
                ),
                calls=(("f", '{"n": 2, "a": ["é"]}'), G),
            )
        ],
    ),
    "step_3": Family(
        [],
        ["<|BOT|>assistant\n"],
        [
            full(
                f"{THOUGHT}Ok🦉<｜tool_calls_begin｜>\n"
                + step_3(
                    "f",
                    '<steptml:parameter name="s">é</steptml:parameter>\n'
                    '<steptml:parameter name="n">2</steptml:parameter>\n',
                )
                + f"{step_3('g')}<｜tool_calls_end｜>"
            )
        ],
    ),
    "ernie": Family(
        [["<global_setting>", "<response>"]],
        [CHATML],
        [
            full(
                f"{THOUGHT}<response>\nOk🦉\n</response>\n\n<tool_call>\n{CALL_F}\n</tool_call>\n"
                f"\n<tool_call>\n{CALL_G}\n</tool_call>\n"
            ),
            full(f"{THOUGHT}\n<tool_call>\n{CALL_F}\n</tool_call>\n", content="", calls=(F,)),
        ],
    ),
    "longcat": Family(
        [["<longcat_tool_call>"]],
        ["<longcat_assistant>", " ASSISTANT:"],
        [
            full(
                f"{LONGCAT_THOUGHT}Ok🦉<longcat_tool_call>\n{CALL_F}\n</longcat_tool_call>"
                f"<longcat_tool_call>\n{CALL_G}\n</longcat_tool_call>"
            )
        ],
    ),
    "longcat_2": Family(
        [],
        ["<longcat_assistant>"],
        [
            full(
                f"{LONGCAT_THOUGHT}Ok🦉<longcat_tool_call>f\n"
                + KEYS_AND_VALUES.replace("arg_", "longcat_arg_")
                + "</longcat_tool_call>\n<longcat_tool_call>g\n</longcat_tool_call>"
            )
        ],
    ),
    "olmo_3": Family(
        [["<function_calls>", "<functions>"]],
        [CHATML],
        [full(f'{THOUGHT}Ok🦉<function_calls>f(s="é", n=2)\ng()</function_calls>')],
    ),
    "internlm": Family(
        [],
        [CHATML],
        [
            full(
                f"{THOUGHT}Ok🦉<|action_start|><|plugin|>\n{CALL_F}<|action_end|>"
                f"<|action_start|> <|plugin|>\n{CALL_G}<|action_end|>"
            ),
            Reply(
                f'<|action_start|><|plugin|>\n{{"name": "f", "parameters": {ARGS}}}<|action_end|>'
            ),
        ],
    ),
    "function_gemma": Family(
        [],
        ["<start_of_turn>model\n", "<end_function_response>"],
        [
            full(
                "Ok🦉<start_function_call>call:f{s:<escape>é<escape>,n:2}<end_function_call>"
                "<start_function_call>call:g{}<end_function_call>",
                reasoning="",
            )
        ],
        ("<end_of_turn>", "<start_function_response>"),
    ),
    "hunyuan": Family(
        [["<tool_calls>", "<|extra_0|>"]],
        ["<|extra_0|>"],
        [
            full(
                f"<think>\nHm\n</think>\n<answer>\nOk🦉<tool_calls>[{BOTH}]</tool_calls>\n</answer>"
            ),
            Reply("<think>\n\n</think>\n<answer>\n助手：Ok🦉\n</answer>", "Ok🦉", calls=()),
        ],
    ),
    "hunyuan_3_preview": Family([], ["<｜hy_Assistant｜>"], hunyuan("", "<tool_sep>")),
    "hunyuan_3": Family(
        [],
        ["<｜hy_Assistant:opensource｜>"],
        hunyuan(":opensource", "<tool_sep>"),
    ),
    "hunyuan_4": Family(
        [],
        ["<｜hy_start:opensource｜>assistant<｜hy_middle:opensource｜>"],
        hunyuan(":opensource", ""),
    ),
    "firefunction": Family(
        [["functools[", "<|start_header_id|>"]],
        LLAMA_TURNS,
        [full(f"Ok🦉 functools[{BOTH}]", reasoning="")],
    ),
    "phi_4_mini": Family(
        [["functools[", "<|assistant|>"], ["<|/tool|>"]],
        ["<|assistant|>"],
        [
            full(f"Ok🦉<|tool_call|>[{BOTH}]<|/tool_call|>", reasoning=""),
            Reply(f"functools[{CALL_F}]"),
            Reply(
                f"<|tool_call|>{CALL_F}<|/tool_call|><|tool_call|>{CALL_G}<|/tool_call|>",
                calls=(F, G),
            ),
        ],
    ),
}

_ONE_TOKEN = re.compile(
    r"<\|[^<>]+>|<\w+\|>|<｜(?!DSML)[^<>]+｜>|｜DSML｜|\[/?[A-Z_]+\]"
    r"|</?(?:\w+:|longcat_)?(?:think|tool_call|arg_key|arg_value)>|<\w+:opensource>|</\w+:opensource>"
    r"|\]<\]minimax\[>\[|<\w+_(?:function_call|function_response|of_turn)>|<escape>"
)


def marker_tokens():
    """The markers that are one token in their own family's vocabulary."""
    texts = [
        text
        for family in FAMILIES.values()
        for text in (*family.turn_starts, *family.ends, *(reply.text for reply in family.replies))
    ]
    return sorted({marker for text in texts for marker in _ONE_TOKEN.findall(text)})
