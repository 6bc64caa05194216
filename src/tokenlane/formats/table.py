"""The known formats. `patterns.py` explains the notation."""

from dataclasses import replace

from tokenlane.formats.format import ReplyFormat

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

# A template has the first format whose signs are all in its source.
SIGNS: tuple[tuple[ReplyFormat, tuple[str, ...]], ...] = (
    (GPT_OSS, ("<|channel|>", "<|message|>")),
    (GEMMA_4, ("<|tool_call>",)),
    (DSML, ("｜DSML｜",)),
    (DEEPSEEK_V3, ("<｜tool▁sep｜>", "```json")),
    (DEEPSEEK_V31, ("<｜tool▁sep｜>",)),
    (KIMI_K2, ("<|tool_call_argument_begin|>",)),
    (MINIMAX_M2, ("<minimax:tool_call>",)),
    (SEED, ("<seed:tool_call>",)),
    (GLM, ("<arg_key>", "<tool_call>")),
    (QWEN_XML, ("<tool_call>", "<function=", "<parameter=")),
    (SOLAR, ("<|tool_call:name|>",)),
    (MISTRAL, ("[TOOL_CALLS]", "[ARGS]")),
    (MISTRAL_LIST, ("[TOOL_CALLS]",)),
    (PYTHON_LIST, ("<|tool_call_start|>",)),
    (PYTHON_LIST, ("<|tool_list_start|>",)),
    (PYTHON_LIST, ("List of tools: [", "<|im_start|>")),
    (PYTHON_LIST, ("<|python_start|>",)),
    (PYTHON_LIST, ("[func_name1(",)),
    (APRIEL, ("<tool_calls>", "[BEGIN FINAL RESPONSE]")),
    (APERTUS, ("<|tools_prefix|>",)),
    (NEMOTRON_2, ("<TOOLCALL>",)),
    (COMMAND_R7B, ("<|START_ACTION|>",)),
    (COMMAND_R, ("<|CHATBOT_TOKEN|>", "Action:", "tool_name")),
    (GIGACHAT, ("<|role_sep|>", "function")),
    (GRANITE_3, ("<|tool_call|>", "<|start_of_role|>")),
    # Others, as Hunyuan, use this tag around something else than a JSON object.
    (HERMES, ("<tool_call>", 'arguments":')),
    (HERMES, ("<tool_call>", 'arguments\\":')),
    (FUNCTIONARY, ("<function=", "<|start_header_id|>")),
    (FUNCTIONARY_32, (">>>all", "<|start_header_id|>")),
    (LLAMA_3, ("<|start_header_id|>", '"parameters": ', "ipython")),
    (THINK, ("</think>",)),
    (THINK, ("<think>",)),
)
FORMATS = {reply_format.name: reply_format for reply_format, _ in SIGNS}
