"""vLLM's names for its parsers, as `--tool-call-parser` and `--reasoning-parser` take them.

A template knows its model better than a name does: one name often stands for several formats, and
a line is often copied from another model's. So a name supplies only what the template lacks.
"""

from collections.abc import Mapping
from dataclasses import replace

from tokenlane.chat.renderer import Renderer, chat_format_of, source_of
from tokenlane.errors import InvalidInput
from tokenlane.generation.settings import Settings
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.table import FORMATS

_Names = Mapping[str, ReplyFormat | None]


def _by_name(rows: Mapping[str, str], without_row: str) -> dict[str, ReplyFormat | None]:
    named = {name: FORMATS[row] for row, names in rows.items() for name in names.split()}
    return {**dict.fromkeys(without_row.split()), **named}


# For each row of the table of formats, vLLM's names. The other names need a template that shows
# their format.
_CALLS = _by_name(
    {
        "apertus": "apertus",
        "command_r7b": "cohere_command3 cohere_command4",
        "deepseek_v3": "deepseek_v3",
        "deepseek_v31": "deepseek_v31",
        "dsml": "deepseek_v32 deepseek_v4 deepseek_v41",
        "ernie": "ernie45",
        "function_gemma": "functiongemma",
        "gemma_4": "gemma4",
        "gigachat": "gigachat3",
        "glm": "glm45 glm47",
        "gpt_oss": "openai",
        "granite_3": "granite",
        "hermes": "hermes granite4 qwen3_json",
        "hunyuan": "hunyuan_a13b",
        "hunyuan_3": "hy_v3",
        "hunyuan_4": "hy_v4",
        "internlm": "internlm",
        "kimi_k2": "kimi_k2",
        "kimi_k3": "kimi_k3",
        "llama_3": "llama3_json llama4_json",
        "longcat": "longcat",
        "minimax_m2": "minimax_m2",
        "minimax_m3": "minimax_m3",
        "mistral": "mistral",
        "olmo_3": "olmo3",
        "phi_4_mini": "phi4_mini_json",
        "python_list": "pythonic llama4_pythonic lfm2",
        "qwen_xml": "qwen3_coder qwen3_xml mimo step3p5",
        "seed": "seed_oss",
        "step_3": "step3",
    },
    "beam dots ergo granite-20b-fc granite_toolcall_parser hf inkling k2_horizon ling3 minicpm5 "
    "muse muse_glimmer musespark plamo3 poolside_v1 qwen4 ripple step5 xlam zaya zaya_xml",
)
_REASONING = _by_name(
    {
        "command_r7b": "cohere_command3 cohere_command4",
        "gemma_4": "gemma4",
        "gpt_oss": "openai_gptoss",
        "hunyuan_3": "hy_v3",
        "hunyuan_4": "hy_v4",
        "kimi_k3": "kimi_k3",
        "minimax_m3": "minimax_m3",
        "mistral": "mistral",
        "seed": "seed_oss",
        "think": "deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45 glm45 glm47 "
        "granite_thinking_parser holo2 hunyuan_a13b kimi_k2 ling3 mimo minicpmv minimax_m2 "
        "minimax_m2_append_think nemotron_v3 olmo3 poolside_v1 qwen3 step3 step3p5 step5",
    },
    "beam ergo hf inkling k2_horizon muse muse_glimmer musespark plamo3 qwen4 ripple zaya",
)
_REASONING["granite"] = ReplyFormat(
    "granite", reasoning="^Here is my thought process:\n{text}\nHere is my response:\n"
)


def format_for_parsers(renderer: Renderer, settings: Settings) -> ReplyFormat | None:
    """The template's format with what the names add to it, or None if they add nothing."""
    for_calls = _named("--tool-call-parser", settings.tool_call_parser, _CALLS)
    for_reasoning = _named("--reasoning-parser", settings.reasoning_parser, _REASONING)
    if settings.reply_format or not (for_calls or for_reasoning):
        return None
    try:
        source = source_of(renderer, None, has_tools=True)
    except InvalidInput:
        return None  # A model without a template has no chats to read.
    chat_format = chat_format_of(renderer, None, has_tools=True)
    own = form = chat_format.reply_format
    if for_calls and chat_format.traits.tools and not (own and own.calls):
        form = _with_calls(own, _CALLS[for_calls] or _no_format("--tool-call-parser", for_calls))
    if for_reasoning and _lacks_reasoning(own, _REASONING[for_reasoning], source):
        named = _REASONING[for_reasoning] or _no_format("--reasoning-parser", for_reasoning)
        base = form or replace(named, calls=(), call_lists=())
        form = replace(base, reasoning=named.reasoning)
    return None if form is own else form


def _named(flag: str, name: str | None, names: _Names) -> str | None:
    """vLLM's Rust front end says "auto" for the model's own."""
    if name in (None, "", "auto"):
        return None
    if name not in names:
        raise InvalidInput(
            f"{flag} {name!r:.60} is none of vLLM's parsers. Leave it out, since the template "
            f"shows most formats, or use one of: {', '.join(sorted(names))}."
        )
    return name


def _no_format(flag: str, name: str) -> ReplyFormat:
    raise InvalidInput(
        f"{flag} {name} works only with a chat template that shows its format, and this one does "
        "not. Pass such a --chat-template, choose a --reply-format, or leave the flag out."
    )


def _with_calls(own: ReplyFormat | None, named: ReplyFormat) -> ReplyFormat:
    if own is None:
        return named
    return replace(
        named,
        reasoning=own.reasoning or named.reasoning,
        ignore=tuple(dict.fromkeys([*own.ignore, *named.ignore])),
        ends=tuple(dict.fromkeys([*own.ends, *named.ends])),
        turn_starts=own.turn_starts or named.turn_starts,
    )


def _lacks_reasoning(own: ReplyFormat | None, named: ReplyFormat | None, source: str) -> bool:
    """Most rows allow for `<think>`. That yields to markers which the template itself has."""
    if own is None or own.reasoning_markers is None:
        return True
    if named is None or named.reasoning_markers is None:
        return False
    has_own = any(marker in source for marker in own.reasoning_markers)
    return not has_own and all(marker in source for marker in named.reasoning_markers)
