"""The known formats. `patterns.py` explains the notation."""

from dataclasses import replace

from tokenlane.reply.formats.format import ReplyFormat

_CHATML = "<|im_start|>assistant\n"
_LLAMA = ("<|end_header_id|>\n\n", "<|header_end|>\n\n")

THINK = ReplyFormat(
    "think",
    reasoning="<think>\n{text}\n</think>\n\n",
    turn_starts=(
        _CHATML,
        "<｜Assistant｜>",
        "<|assistant|>",
        "<|end_of_role|>",
        "<sep>assistant: ",
    ),
)
HERMES = replace(THINK, name="hermes", calls="\n\n<tool_call> {call} </tool_call>")
QWEN_XML = replace(
    THINK,
    name="qwen_xml",
    calls=(
        "\n\n<tool_call> <function={name}>{pairs}</function> </tool_call>",
        # Qwen3-Coder often leaves the first marker out.
        "\n\n<function={name}>{pairs}</function> </tool_call>",
    ),
    pairs="<parameter={key}>\n{value}\n</parameter>",
)
SEED = ReplyFormat(
    "seed",
    reasoning="<seed:think>{text}</seed:think>\n",
    calls="\n\n<seed:tool_call> <function={name}>{pairs}</function> </seed:tool_call>",
    pairs="<parameter={key}>{value}</parameter>",
    turn_starts="<seed:bos>assistant\n",
)
GLM = replace(
    THINK,
    name="glm",
    calls="\n<tool_call> {name}{pairs}</tool_call>",
    pairs="<arg_key>{key}</arg_key> <arg_value>{value}</arg_value>",
    ends=("<|observation|>", "<|user|>"),
)
DEEPSEEK_V3 = replace(
    THINK,
    name="deepseek_v3",
    turn_starts=("<｜Assistant｜>", "<｜tool▁output▁end｜>", "<｜tool▁outputs▁end｜>"),
    # The templates write the opener only in a conversation's first turn with calls.
    call_lists=(
        "<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>",
        "^{calls}<｜tool▁calls▁end｜>",
    ),
    calls="<｜tool▁call▁begin｜>{skip}<｜tool▁sep｜>{name} ```json{arguments}"
    "``` <｜tool▁call▁end｜>",
    fillers="function",
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    name="deepseek_v31",
    calls="<｜tool▁call▁begin｜> {name} <｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
    fillers=(),
)
DSML = replace(
    THINK,
    name="dsml",
    turn_starts=("<｜Assistant｜>", "</function_results>\n\n"),
    call_lists=[
        f"\n\n<｜DSML｜ {tag}>{{calls}}</｜DSML｜ {tag}>"
        for tag in ("function_calls", "tool_calls", "calls")
    ],
    calls='<｜DSML｜ invoke name="{name}">{pairs}</｜DSML｜ invoke>',
    pairs=(
        '<｜DSML｜ parameter name="{key}" string="true">{string}</｜DSML｜ parameter>',
        '<｜DSML｜ parameter name="{key}" string="false">{json}</｜DSML｜ parameter>',
        '<｜DSML｜ parameter name="{key}">{value}</｜DSML｜ parameter>',
    ),
)
KIMI_K2 = replace(
    THINK,
    name="kimi_k2",
    call_lists="<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>",
    calls=[
        f"<|tool_call_begin|> {header} <|tool_call_argument_begin|>{{arguments}}<|tool_call_end|>"
        for header in ("functions.{name}:{id}", "{name}:{id}")
    ],
    call_id="functions.{name}:{id}",
    turn_starts="<|im_middle|>",
)
MINIMAX_M2 = replace(
    THINK,
    name="minimax_m2",
    call_lists="\n\n<minimax:tool_call>{calls}</minimax:tool_call>",
    calls='<invoke name="{name}">{pairs}</invoke>',
    pairs='<parameter name="{key}">{value}</parameter>',
    turn_starts="]~b]ai\n",
)
GEMMA_4 = ReplyFormat(
    "gemma_4",
    reasoning="<|channel>thought\n{text}\n<channel|>",
    calls="<|tool_call>call:{name}{object}<tool_call|>",
    quote='<|"|>',
    ends=("<turn|>", "<|tool_response>"),
    turn_starts=("<|turn>model\n", "<tool_response|>"),
)
GPT_OSS = ReplyFormat(
    "gpt_oss",
    reasoning=(
        "<|channel|>analysis<|message|>{text}<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel|>analysis<|message|>{text}<|end|>",
        "<|channel|>analysis to=assistant<|message|>{text}<|end|>",
    ),
    # The recipient stands before or after the channel. Built-in tools have no namespace.
    calls=[
        f"{before} to={namespace}{{name}}{after}{{skip}}<|message|>{{arguments}}"
        for before, after in [
            ("^", " <|channel|>"),
            ("<|start|>assistant", " <|channel|>"),
            ("<|channel|>{skip}", ""),
        ]
        for namespace in ("functions.", "")
    ],
    fillers=(
        "commentary",
        "analysis",
        "commentary json",
        "commentary <|constrain|>json",
        " <|constrain|>json",
    ),
    # The short forms are what is left of a header when the reply is cut inside it.
    ignore=(
        "<|channel|>{skip}<|message|>",
        # A message that the model addresses to itself is no call.
        "^ to=assistant",
        "<|start|>assistant to=assistant",
        "<|channel|>{skip} to=assistant",
        "<|channel|>final",
        "<|channel|>analysis",
        "<|channel|>commentary",
        "<|start|>assistant",
        "<|end|>",
    ),
    ends=("<|return|>", "<|call|>"),
    turn_starts="<|start|>assistant",
)
MISTRAL = ReplyFormat(
    "mistral",
    reasoning="[THINK]{text}[/THINK]",
    calls=(
        "[TOOL_CALLS] {name}[ARGS]{arguments}",
        "[TOOL_CALLS] {name}[CALL_ID]{id}[ARGS]{arguments}",
    ),
    call_id="{id}",  # Mistral's templates refuse any id but nine letters and digits.
    turn_starts=("[/INST]", "[/TOOL_RESULTS]"),
)
MISTRAL_LIST = replace(
    MISTRAL, name="mistral_list", call_lists="[TOOL_CALLS] [{calls}]", calls="{call}", separator=","
)
LLAMA_3 = ReplyFormat(
    "llama_3",
    calls=("^{call}", "<|python_tag|> {call}", "<|python_tag|> {name}.call{keywords}"),
    separator=";",
    ends=("<|eom_id|>", "<|eot_id|>"),
    turn_starts=_LLAMA,
)
PYTHON_LIST = replace(
    THINK,
    name="python_list",
    call_lists=(
        "<|tool_call_start|> [{calls}] <|tool_call_end|>",
        "<|python_start|> [{calls}] <|python_end|>",
        "^[{calls}]",
    ),
    calls="{name}{keywords}",
    separator=",",
    ends=("<|eom|>", "<|eom_id|>"),
    turn_starts=(_CHATML, *_LLAMA),
)
FUNCTIONARY = replace(
    LLAMA_3, name="functionary", calls="<function={name}>{arguments}</function>", separator=""
)
FUNCTIONARY_32 = replace(
    FUNCTIONARY,
    name="functionary_32",
    calls=("^{name} {arguments}", ">>>{name} {arguments}"),
    ignore=("^all\n", ">>>all\n"),
    turn_starts="<|end_header_id|>\n\n>>>",
)
GIGACHAT = ReplyFormat(
    "gigachat",
    calls=(
        "<|function_call|> {call}",
        "<|message_sep|> function call<|role_sep|> {call}",
        "^function call<|role_sep|> {call}",
    ),
    turn_starts="assistant<|role_sep|>\n",
)
SOLAR = ReplyFormat(
    "solar",
    reasoning=(
        "<|think|>{text}<|end|><|begin|>assistant<|content|>",
        "<|think|>{text}<|end|>",
    ),
    call_lists="<|tool_calls|>{calls}",
    calls="<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>{arguments}"
    "<|tool_call:end|>",
    call_id="{id}",
    ignore=("<|begin|>assistant", "<|content|>", "<|end|>"),
    ends=("<|calls|>", "<|flush|>"),
    turn_starts="<|begin|>assistant",
)

KIMI_K3 = ReplyFormat(
    "kimi_k3",
    reasoning="<|open|>think<|sep|>{text}<|close|>think<|sep|>",
    call_lists="<|open|>tools<|sep|>{calls}<|close|>tools<|sep|>",
    calls='<|open|>call tool="{name}" index="{skip}"<|sep|>{pairs}<|close|>call<|sep|>',
    pairs=[
        f'<|open|>argument key="{{key}}" type="{kind}"<|sep|>{body}<|close|>argument<|sep|>'
        for body, kinds in [
            ("{string}", ["string"]),
            ("{json}", ["number", "boolean", "null", "array", "object"]),
        ]
        for kind in kinds
    ],
    fillers=[str(index) for index in range(1, 17)],
    ignore=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ends="<|end_of_msg|>",
    turn_starts='<|open|>message role="assistant"<|sep|>',
)
MINIMAX_M3 = ReplyFormat(
    "minimax_m3",
    reasoning="<mm:think>{text}</mm:think>",
    call_lists="]<]minimax[>[<tool_call>{calls}]<]minimax[>[</tool_call>",
    calls=']<]minimax[>[<invoke name="{name}">{elements}]<]minimax[>[</invoke>',
    turn_starts="]~b]ai\n",
)
STEP_3 = replace(
    THINK,
    name="step_3",
    call_lists="\n<｜tool_calls_begin｜>{calls}<｜tool_calls_end｜>",
    calls='<｜tool_call_begin｜> function <｜tool_sep｜> <steptml:invoke name="{name}">{pairs}'
    "</steptml:invoke> <｜tool_call_end｜>",
    pairs='<steptml:parameter name="{key}">{value}</steptml:parameter>',
    turn_starts="<|BOT|>assistant\n",
)
ERNIE = replace(
    HERMES, name="ernie", ignore=("^<response>\n", "\n</response>\n"), turn_starts=_CHATML
)
LONGCAT = ReplyFormat(
    "longcat",
    reasoning="<longcat_think>\n{text}\n</longcat_think>\n",
    calls="\n<longcat_tool_call> {call} </longcat_tool_call>",
    turn_starts=("<longcat_assistant>", "ASSISTANT:"),
)
LONGCAT_2 = replace(
    LONGCAT,
    name="longcat_2",
    calls="\n<longcat_tool_call> {name}{pairs}</longcat_tool_call>",
    pairs="<longcat_arg_key>{key}</longcat_arg_key> <longcat_arg_value>{value}</longcat_arg_value>",
    turn_starts="<longcat_assistant>",
)
OLMO_3 = replace(
    THINK,
    name="olmo_3",
    call_lists="<function_calls>{calls}</function_calls>",
    calls="{name}{keywords}",
    separator="\n",
    turn_starts=_CHATML,
)
INTERNLM = replace(
    THINK,
    name="internlm",
    calls="<|action_start|> <|plugin|> {call} <|action_end|>",
    turn_starts=_CHATML,
)
FUNCTION_GEMMA = ReplyFormat(
    "function_gemma",
    calls="<start_function_call>call:{name}{object}<end_function_call>",
    quote="<escape>",
    ends=("<end_of_turn>", "<start_function_response>"),
    turn_starts=("<start_of_turn>model\n", "<end_function_response>"),
)


def _hunyuan(name: str, suffix: str, turn_start: str, *, has_separator: bool) -> ReplyFormat:
    """From Hunyuan 3 on, every marker of a release ends in the same suffix."""
    separator = f" <tool_sep{suffix}>" if has_separator else ""
    return ReplyFormat(
        name,
        reasoning=f"<think{suffix}>{{text}}</think{suffix}>",
        call_lists=f"<tool_calls{suffix}>{{calls}}</tool_calls{suffix}>",
        calls=f"<tool_call{suffix}> {{name}}{separator}{{pairs}}</tool_call{suffix}>",
        pairs=f"<arg_key{suffix}>{{key}}</arg_key{suffix}> "
        f"<arg_value{suffix}>{{value}}</arg_value{suffix}>",
        turn_starts=turn_start,
    )


HUNYUAN_3_PREVIEW = _hunyuan("hunyuan_3_preview", "", "<｜hy_Assistant｜>", has_separator=True)
HUNYUAN_3 = _hunyuan(
    "hunyuan_3", ":opensource", "<｜hy_Assistant:opensource｜>", has_separator=True
)
HUNYUAN_4 = _hunyuan(
    "hunyuan_4", ":opensource", "assistant<｜hy_middle:opensource｜>", has_separator=False
)

# These write a JSON list of calls, and differ in what surrounds it.
GRANITE_3 = replace(
    THINK, name="granite_3", call_lists="<|tool_call|> [{calls}]", calls="{call}", separator=","
)
NEMOTRON_2 = replace(
    GRANITE_3,
    name="nemotron_2",
    call_lists="\n\n<TOOLCALL> [{calls}] </TOOLCALL>",
    turn_starts="<SPECIAL_11>Assistant\n",
)
APRIEL = replace(
    GRANITE_3,
    name="apriel",
    reasoning="Here are my reasoning steps:\n{text}\n[BEGIN FINAL RESPONSE]\n",
    call_lists="\n<tool_calls> [{calls}] </tool_calls>",
    ignore="\n[END FINAL RESPONSE]",
    turn_starts=("<|begin_assistant|>\n", "<|assistant|>\n"),
)
APERTUS = replace(
    GRANITE_3,
    name="apertus",
    reasoning="<|inner_prefix|>{text}<|inner_suffix|>",
    call_lists="<|tools_prefix|> [{calls}] <|tools_suffix|>",
    calls='{ "{name}" :{arguments}}',
    turn_starts="<|assistant_start|>",
)
COMMAND_R7B = replace(
    GRANITE_3,
    name="command_r7b",
    reasoning="<|START_THINKING|>{text}<|END_THINKING|>",
    call_lists="<|START_ACTION|> [{calls}] <|END_ACTION|>",
    name_keys="tool_name",
    ignore=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    turn_starts="<|CHATBOT_TOKEN|>",
)
COMMAND_R = replace(
    COMMAND_R7B,
    name="command_r",
    reasoning=(),
    call_lists="\nAction: ```json [{calls}] ```",
    ignore=(),
)
HUNYUAN = replace(
    GRANITE_3,
    name="hunyuan",
    call_lists="<tool_calls> [{calls}] </tool_calls>",
    # With tools, the prompt asks for answers that begin with the word for "Assistant:".
    ignore=("^<answer>\n", "^助手：", "\n</answer>"),
    turn_starts="<|extra_0|>",
)
FIREFUNCTION = replace(
    GRANITE_3,
    name="firefunction",
    reasoning=(),
    call_lists=" functools[{calls}]",
    turn_starts=_LLAMA,
)
PHI_4_MINI = replace(
    FIREFUNCTION,
    name="phi_4_mini",
    # llama.cpp's template asks for the second, and vLLM's for the third. It writes the fourth.
    call_lists=(
        "<|tool_call|> [{calls}] <|/tool_call|>",
        "<|tool_call|>{calls}<|/tool_call|>",
        "functools[{calls}]",
        "^{calls}",
    ),
    turn_starts="<|assistant|>",
)

# A template that has all the markers of one of these may have that format.
BY_MARKERS = (
    DSML,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    KIMI_K2,
    KIMI_K3,
    MINIMAX_M3,
    STEP_3,
    LONGCAT_2,
    INTERNLM,
    FUNCTION_GEMMA,
    HUNYUAN_3,
    HUNYUAN_4,
    HUNYUAN_3_PREVIEW,
    MINIMAX_M2,
    SEED,
    SOLAR,
    APERTUS,
    NEMOTRON_2,
    COMMAND_R7B,
)
# The others share their markers, or have templates that only describe their calls. Such a template
# has all of a format's signs in its source.
SIGNS: tuple[tuple[ReplyFormat, tuple[str, ...]], ...] = (
    (GPT_OSS, ("<|channel|>", "<|message|>")),
    (GEMMA_4, ("<|tool_call>",)),
    (ERNIE, ("<global_setting>", "<response>")),
    (LONGCAT, ("<longcat_tool_call>",)),
    (OLMO_3, ("<function_calls>", "<functions>")),
    (HUNYUAN, ("<tool_calls>", "<|extra_0|>")),
    (FIREFUNCTION, ("functools[", "<|start_header_id|>")),
    (PHI_4_MINI, ("functools[", "<|assistant|>")),
    (PHI_4_MINI, ("<|/tool|>",)),
    (GLM, ("<arg_key>", "<tool_call>")),
    (QWEN_XML, ("<tool_call>", "<function=", "<parameter=")),
    (MISTRAL, ("[TOOL_CALLS]", "[ARGS]")),
    (MISTRAL_LIST, ("[TOOL_CALLS]",)),
    (PYTHON_LIST, ("<|tool_call_start|>",)),
    (PYTHON_LIST, ("<|tool_list_start|>",)),
    (PYTHON_LIST, ("List of tools: [", "<|im_start|>")),
    (PYTHON_LIST, ("<|python_start|>",)),
    (PYTHON_LIST, ("[func_name1(",)),
    (APRIEL, ("<tool_calls>", "[BEGIN FINAL RESPONSE]")),
    (COMMAND_R, ("<|CHATBOT_TOKEN|>", "Action:", "tool_name")),
    (GIGACHAT, ("<|role_sep|>", "function")),
    (GRANITE_3, ("<|tool_call|>", "<|start_of_role|>")),
    # Others, as the small Hunyuan models, use this tag around something else than a JSON object.
    (HERMES, ("<tool_call>", 'arguments":')),
    (HERMES, ("<tool_call>", 'arguments\\":')),
    (FUNCTIONARY, ("<function=", "<|start_header_id|>")),
    (FUNCTIONARY_32, (">>>all", "<|start_header_id|>")),
    (LLAMA_3, ("<|start_header_id|>", '"parameters": ', "ipython")),
    (THINK, ("</think>",)),
    (THINK, ("<think>",)),
)
FORMATS = {row.name: row for row in (*BY_MARKERS, *(row for row, _ in SIGNS))}
