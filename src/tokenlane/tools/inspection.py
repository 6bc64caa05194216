"""What a model is, from its small files alone, so that a loader can choose before it loads."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenlane.chat.templates.probe import probe
from tokenlane.chat.templates.template import Template
from tokenlane.errors import InvalidInput, LoadError
from tokenlane.formats import detect
from tokenlane.model.added_tokens import listed_tokens
from tokenlane.model.files import Folder
from tokenlane.model.gguf.header import read_metadata
from tokenlane.model.gguf.load import gguf_info, load_gguf
from tokenlane.model.info import ModelInfo, read_info
from tokenlane.model.load import holds_gguf, locate, read_model, tokenizer_config
from tokenlane.model.modalities import Evidence, folder_modalities, gguf_modalities
from tokenlane.tokenizer.checks import check_list, check_text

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
    templates = info.chat_templates
    for_tools = templates.get("tool_use") or templates.get("default")
    reply_format, fault = detect(for_tools or "", info.tokenizer_config)
    if fault:
        problems.append(fault)
    return ModelReport(
        name=name,
        modalities=frozenset(found),
        evidence={modality: tuple(found[modality]) for modality in MODALITIES if modality in found},
        context_length=info.context_length,
        end_ids=frozenset(info.end_ids),
        template_supports=_template_supports(info, problems),
        reply_format=reply_format.name if reply_format else None,
        problems=tuple(problems),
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
    if file and file.name != "config.json":
        try:
            return read_model(name, file).info
        except LoadError as error:
            if not folder.has("config.json"):
                raise
            problems.append(str(error))
    elif not folder.has("config.json"):
        raise LoadError(f"{name} has no config.json and no tokenizer. Name a model's folder.")
    elif file is None:
        problems.append(f"{name} has no tokenizer files that tokenlane reads.")
    config = tokenizer_config(folder)
    return read_info(name, folder, config, listed_tokens(config))


def _template_supports(info: ModelInfo, problems: list[str]) -> frozenset[str] | None:
    sources = [
        text for name, text in info.chat_templates.items() if name in ("default", "tool_use")
    ]
    # Templates join these to strings, which fails if a folder of configs does not name them.
    constants = {"bos_token": "", "eos_token": "", "documents": None, **info.named_tokens}
    supported: set[str] = set()
    for source in sources:
        try:
            traits = probe(Template(source), constants)
        except InvalidInput as error:
            problems.append(str(error))
            return None
        if not traits.written:
            problems.append("The chat template fails on a plain conversation.")
            return None
        reply_format = detect(source, info.tokenizer_config).format
        markers = reply_format and reply_format.reasoning_markers
        abilities = {
            "system": traits.system,
            "developer": traits.developer,
            "tools": traits.tools,
            "parallel_tool_calls": traits.tools and traits.parallel_calls,
            # Some templates only strip reasoning from the history, or keep it only beside calls.
            "reasoning": traits.reasoning or bool(markers and markers[1] in source),
            "images": traits.images,
        }
        supported |= {ability for ability, present in abilities.items() if present}
    return frozenset(supported) if sources else None
