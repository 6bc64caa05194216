"""Whether a model can chat, call tools and take images, and what to pass where it cannot."""

from typing import NamedTuple

from tokenlane.chat.media.layouts import LAYOUTS, find_layout
from tokenlane.chat.templates.probe import probe
from tokenlane.chat.templates.template import Template
from tokenlane.errors import InvalidInput
from tokenlane.model.info import ModelInfo
from tokenlane.reply.formats.detect import detect
from tokenlane.reply.formats.format import ReplyFormat

ABILITIES = ("chat", "tools", "images")
_PASS_A_TEMPLATE = "as chat_template (--chat-template on the command line)"


class Abilities(NamedTuple):
    # What the templates handle, or None if there is no usable one.
    template_supports: frozenset[str] | None
    reply_format: ReplyFormat | None
    # For each of `ABILITIES` that the model lacks, the reason and what to do.
    cannot: dict[str, str]
    # Faults in the model's template or in its declared reply format.
    problems: list[str]


def find_abilities(info: ModelInfo, has_image_encoder: bool) -> Abilities:
    templates = info.chat_templates
    for_tools = templates.get("tool_use") or templates.get("default")
    reply_format, fault = detect(for_tools or "", info.tokenizer_config)
    problems = [fault] if fault else []
    try:
        supports = _template_supports(info)
    except InvalidInput as error:
        problems.append(str(error))
        supports = None
    reasons = {
        "chat": _why_no_chat(info, supports),
        "tools": _why_no_tools(supports, reply_format),
        "images": _why_no_images(info, supports, has_image_encoder),
    }
    cannot = {ability: reason for ability, reason in reasons.items() if reason}
    return Abilities(supports, reply_format, cannot, problems)


def _why_no_chat(info: ModelInfo, supports: frozenset[str] | None) -> str | None:
    if not info.chat_templates:
        return f"It has no chat template. Pass Jinja source {_PASS_A_TEMPLATE}."
    if "default" not in info.chat_templates:
        names = ", ".join(sorted(info.chat_templates))
        return f"It has no default chat template. Pass one of {names} {_PASS_A_TEMPLATE}."
    if supports is None:
        return f"Its chat template is faulty. Pass another {_PASS_A_TEMPLATE}."
    return None


def _why_no_tools(supports: frozenset[str] | None, reply_format: ReplyFormat | None) -> str | None:
    if supports is None:
        return "Tools need a chat template."
    if "tools" not in supports:
        return (
            "Its chat template lists no tools. If the model knows them, pass one that does "
            f"{_PASS_A_TEMPLATE}."
        )
    if not (reply_format and reply_format.calls):
        return (
            "Its chat template lists tools, but the format of its calls is not known. Pass one "
            "as reply_format (--reply-format on the command line)."
        )
    return None


def _why_no_images(
    info: ModelInfo, supports: frozenset[str] | None, has_encoder: bool
) -> str | None:
    if not has_encoder:
        return "Its files show no image encoder."
    if find_layout(info) is None:
        if "model_type" not in info.config:
            return "Image tokens are laid out by config.json. Pass a folder that has one."
        return (
            f"Image tokens are not laid out for the model type {info.config.get('model_type')!r}, "
            f"only for {', '.join(LAYOUTS)}."
        )
    if supports is None or "images" not in supports:
        return f"It has no chat template that writes images. Pass one {_PASS_A_TEMPLATE}."
    return None


def _template_supports(info: ModelInfo) -> frozenset[str] | None:
    sources = [
        text for name, text in info.chat_templates.items() if name in ("default", "tool_use")
    ]
    # Templates join these to strings, which fails if a folder of configs does not name them.
    constants = {"bos_token": "", "eos_token": "", "documents": None, **info.named_tokens}
    supported: set[str] = set()
    for source in sources:
        traits = probe(Template(source), constants)
        if not traits.written:
            raise InvalidInput("The chat template fails on a plain conversation.")
        reply_format = detect(source, info.tokenizer_config).format
        markers = reply_format and reply_format.reasoning_markers
        handled = {
            "system": traits.system,
            "developer": traits.developer,
            "tools": traits.tools,
            "parallel_tool_calls": traits.tools and traits.parallel_calls,
            # Some templates only strip reasoning from the history, or keep it only beside calls.
            "reasoning": traits.reasoning or bool(markers and markers[1] in source),
            "images": traits.images,
        }
        supported |= {name for name, is_handled in handled.items() if is_handled}
    return frozenset(supported) if sources else None
