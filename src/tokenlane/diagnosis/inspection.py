"""What a model is, from its small files alone, so that a loader can choose before it loads."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tokenlane import stored
from tokenlane.chat.learning.choose import own_format
from tokenlane.chat.media.layouts import LAYOUTS, find_layout
from tokenlane.chat.templates.probe import probe
from tokenlane.chat.templates.template import Template
from tokenlane.errors import InvalidInput, LoadError
from tokenlane.model.added_tokens import listed_tokens
from tokenlane.model.files import Folder
from tokenlane.model.gguf.header import read_metadata
from tokenlane.model.gguf.load import gguf_info, load_gguf
from tokenlane.model.info import ModelInfo, read_info
from tokenlane.model.load import holds_gguf, locate, no_vocabulary, read_model, tokenizer_config
from tokenlane.model.modalities import Evidence, folder_modalities, gguf_modalities
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.tokenizer.checks import check_list, check_text

# What a model can be used for.
USES = ("chat", "tools", "images")
_PASS_A_TEMPLATE = "as chat_template (--chat-template on the command line)"
MODALITIES = ("text", "image", "video", "audio")


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """What `inspect_model` found. None means that the files do not say."""

    name: str
    modalities: frozenset[str]
    # For each modality, what shows it. Under "text", also what rules the others out.
    evidence: Mapping[str, tuple[str, ...]]
    context_length: int | None
    end_ids: frozenset[int]
    # Of "system", "developer", "tools", "parallel_tool_calls", "reasoning" and "images".
    template_supports: frozenset[str] | None
    reply_format: str | None
    # Why the tokenizer or the template cannot be used. The rest of the report still holds.
    problems: tuple[str, ...]
    # For each of "chat", "tools" and "images" that does not work, the reason and what to pass.
    # It is None only in a report that was pickled before there was such a field.
    cannot: Mapping[str, str] | None = None
    # The name of tokenlane's own template, if that is used because the model has none.
    built_in_template: str | None = None

    __reduce__ = stored.reduce

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, in a stable order."""
        supports = self.template_supports
        return {
            **vars(self),
            "modalities": list(self.evidence),
            "evidence": {modality: list(signs) for modality, signs in self.evidence.items()},
            "end_ids": sorted(self.end_ids),
            "template_supports": None if supports is None else sorted(supports),
            "problems": list(self.problems),
            "cannot": self.cannot,
            "built_in_template": self.built_in_template,
        }


def inspect_model(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    modalities: Iterable[str] | None = None,
) -> ModelReport:
    """Look at a hub id, a folder or a file. `modalities` overrides what the files say."""
    name = os.fspath(source) if isinstance(source, os.PathLike) else source
    check_text(name, "source")
    override = None if modalities is None else _override(modalities)
    folder, file = locate(name, revision, inspecting=True)
    problems: list[str] = []
    if file and holds_gguf(file):
        metadata = read_metadata(file)
        found = override or gguf_modalities(file, metadata, folder)
        try:
            info, _ = load_gguf(name, metadata)
        except LoadError as error:
            info = gguf_info(name, metadata)
            problems = [str(error)]
    else:
        info = _folder_info(name, folder, file, problems)
        found = override or folder_modalities(folder)
    found["text"] = found["text"] or ["every language model takes text"]
    support = find_support(info, has_image_encoder="image" in found)
    cannot = support.cannot
    if problems:
        cannot = dict.fromkeys(USES, "Its tokenizer cannot be loaded.") | cannot
    return ModelReport(
        name=name,
        modalities=frozenset(found),
        evidence={modality: tuple(found[modality]) for modality in MODALITIES if modality in found},
        context_length=info.context_length,
        end_ids=frozenset(info.end_ids),
        template_supports=support.template_supports,
        reply_format=support.reply_format.name if support.reply_format else None,
        problems=(*problems, *filter(None, (support.format_fault, support.template_fault))),
        cannot=cannot,
        built_in_template=info.built_in_template,
    )


def _override(modalities: Iterable[str]) -> Evidence:
    chosen = check_list(modalities, "modalities", "strings")
    if unknown := [modality for modality in chosen if modality not in MODALITIES]:
        raise InvalidInput(
            f"There is no modality {unknown[0]!r:.40}. Use any of {', '.join(MODALITIES)}.",
            param="modalities",
        )
    return {modality: ["set by the caller"] for modality in ("text", *chosen)}


def _folder_info(name: str, folder: Folder, file: Path | None, problems: list[str]) -> ModelInfo:
    has_config = folder.has(folder.config_name())
    if file and file.name != folder.config_name():
        try:
            return read_model(name, file).info
        except LoadError as error:
            if not has_config:
                raise
            problems.append(str(error))
    elif not has_config:
        raise LoadError(f"{name} has no config.json and no tokenizer. Name a model's folder.")
    elif file is None:
        problems.append(str(no_vocabulary(name, folder)))
    config = tokenizer_config(folder)
    return read_info(name, folder, config, listed_tokens(config))


class Support(NamedTuple):
    """Whether a model can chat, call tools and take images, and what to pass where it cannot."""

    # What the templates handle, or None if there is no usable one.
    template_supports: frozenset[str] | None
    reply_format: ReplyFormat | None
    # For each of `USES` that the model lacks, the reason and what to do.
    cannot: dict[str, str]
    # Why the model's replies cannot be read, and why its template cannot be used.
    format_fault: str
    template_fault: str


def find_support(info: ModelInfo, has_image_encoder: bool) -> Support:
    reply_format, fault = own_format(info, has_tools=True)
    template_fault = ""
    try:
        supports = _template_supports(info)
    except InvalidInput as error:
        template_fault = str(error)
        supports = None
    reasons = {
        "chat": _why_no_chat(info, supports),
        "tools": _why_no_tools(supports, reply_format),
        "images": _why_no_images(info, supports, has_image_encoder),
    }
    cannot = {use: reason for use, reason in reasons.items() if reason}
    return Support(supports, reply_format, cannot, fault, template_fault)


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
        reply_format = own_format(info, source == info.chat_templates.get("tool_use")).format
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
