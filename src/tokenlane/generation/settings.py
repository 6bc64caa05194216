"""What an operator decides for a server, and what a model's files set where they do not."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tokenlane.chat.messages.conversation import template_variables
from tokenlane.errors import InvalidInput
from tokenlane.model.added_tokens import listed_tokens
from tokenlane.model.files import Folder, read_text
from tokenlane.model.gguf.header import read_metadata
from tokenlane.model.gguf.load import gguf_info
from tokenlane.model.info import ModelInfo, read_info, templates_by_name
from tokenlane.model.load import holds_gguf, locate, tokenizer_config

T = TypeVar("T")

# Other commands take these two flags as well.
REVISION_HELP = "A branch, tag or commit of a hub repository."
CHAT_TEMPLATE_HELP = "A Jinja or JSON file, Jinja source, or one of the model's by name."
# The sampling options that a model can set for itself.
_FROM_MODEL = ("repetition_penalty", "temperature", "top_p", "top_k", "min_p")
# An operator can set these too.
_PENALTIES = {"presence_penalty", "frequency_penalty"}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def flag(
    default: Any,
    *names: str,
    panel: str | None = None,
    read: Callable[[Any], Any] | None = None,
    secret: bool = False,
    **details: Any,
) -> Any:
    """A dataclass's field that is also a flag of the command line, which `cli/flags.py` makes.

    The flag has the field's name, unless `names` gives others. `panel` is its heading in the help,
    and `read` turns what was typed into the field's value. `details` go to Typer's `Option`. A
    tuple's flag can be repeated, and a mapping's is typed as JSON.
    """
    details["rich_help_panel"] = panel
    metadata = {"names": names, "read": read, "details": details}
    return field(default=default, repr=not secret, metadata=metadata)


def flags_of(group: Any) -> list[Field[Any]]:
    return [each for each in fields(group) if each.metadata]


def flag_names(declared: Field[Any]) -> Any:
    return declared.metadata["names"] or ["--" + declared.name.replace("_", "-")]


_model = partial(flag, panel="Model")
_trust = partial(flag, panel="Trust")
_engine = partial(flag, panel="Engine")


class _GenerationConfig(Struct, omit_defaults=True, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None


def _read_template_kwargs(text: str) -> dict[str, Any]:
    given = read_json_flag(text, dict[str, Any], '{"enable_thinking": false}')
    return template_variables(given)


def _read_generation_config(text: str) -> Any:
    return msgspec.to_builtins(read_json_flag(text, _GenerationConfig, '{"temperature": 0.6}'))


def read_json_flag(text: str, kind: type[T], example: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"It must be a JSON object such as '{example}' ({error}).") from None


def read_count(text: str) -> int | None:
    """A whole number as vLLM spells one, where 32k is 32,000 and 32K is 32,768. Else None."""
    found = re.fullmatch(r"(\d{1,12}(?:\.\d{1,9}(?=[kmg]))?)([kmgKMG]?)", text.strip())
    return int(Decimal(found[1]) * _UNITS[found[2]]) if found else None


def _read_context(text: str) -> int | None:
    """The length that fits the engine's memory, which vLLM calls auto, is learnt from it anyway."""
    if str(text).lower() in ("auto", "-1"):
        return None
    count = read_count(str(text))
    if count is None or count < 2:
        raise InvalidInput("It must be auto, or at least 2 tokens, such as 8192, 32k or 32K.")
    return count


def _in_lower_case(hosts: Iterable[str]) -> tuple[str, ...]:
    return tuple(host.lower() for host in hosts)


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    # A name from the table of engines, or "module:name" for a class of the user's.
    kind: str
    url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class MediaHashes:
    """How vLLM hashes images. Its hashes include the model, as its command line names it."""

    algorithm: str
    model: str


@dataclass(frozen=True, kw_only=True)
class Settings:
    # Where the model's files are, if that is not its first name.
    source: str | None = None
    revision: str | None = flag(None, help=REVISION_HELP)
    chat_template: str | None = flag(None, help=CHAT_TEMPLATE_HELP)

    # The first is the one that replies carry.
    model_names: tuple[str, ...] = _model(
        (), "--served-model-name", help="The model's name in the API. Repeat it for aliases."
    )
    max_model_len: int | None = _model(
        None,
        read=_read_context,
        parser=str,
        metavar="TOKENS",
        help="The context length, in place of the model's own. 32k is 32,000, and 32K is 32,768.",
    )
    reply_format: str | None = _model(
        None, help="The format of reasoning and tool calls, in place of the template's."
    )
    tool_call_parser: str | None = _model(
        None, help="vLLM's name for the format of calls. It counts if the template shows none."
    )
    reasoning_parser: str | None = _model(None, help="The same for the format of reasoning.")
    template_kwargs: Mapping[str, Any] | None = _model(
        None,
        "--default-chat-template-kwargs",
        read=_read_template_kwargs,
        help="Template variables for every chat, as a JSON object.",
    )
    generation_config: Mapping[str, Any] | None = _model(
        None,
        "--override-generation-config",
        read=_read_generation_config,
        help="Defaults in place of the model's own, as a JSON object: temperature, top_p, top_k, "
        "min_p, the three penalties and max_new_tokens.",
    )
    sampling_source: Literal["auto", "vllm"] = _model(
        "auto", "--generation-config", help="vllm leaves the model's own sampling defaults out."
    )
    always_streams_usage: bool = _model(
        False, "--enable-force-include-usage", help="Put usage in each chunk of a completion."
    )
    mm_hasher_algorithm: Literal["blake3", "sha256", "sha512"] = _model(
        "blake3", help="How vLLM hashes images. Render gives the same hashes."
    )
    mm_hasher_model: str | None = _model(
        None, help="The model as vLLM was given it, if that is not as it is given here."
    )
    # The default holds about 70 chats of 150,000 tokens.
    segment_cache_mib: int = _model(
        256, min=0, help="The size of the segment cache; 0 turns it off."
    )

    episode_memory_mib: int = _model(
        1024, min=0, help="The size of all episodes. Once it is reached, new work gets a 503."
    )
    episode_idle_timeout: float = _model(
        3600.0, min=0.001, help="The seconds after which an unused episode expires."
    )

    trust_control_tokens: bool = _trust(False, help="Let messages spell control tokens.")
    trust_request_chat_template: bool = _trust(False, help="Run templates that requests bring.")
    allowed_media_domains: tuple[str, ...] = _trust(
        (), read=_in_lower_case, help="A host to fetch images from. Repeat it for more."
    )

    engine_kind: str | None = _engine(
        None,
        "--engine",
        help="What generates: local, vllm, sglang, llama.cpp, or your module:Class.",
    )
    engine_url: str | None = _engine(None, secret=True, help="The address of a remote engine.")
    engine_api_key: str | None = _engine(None, secret=True, help="The engine's bearer token.")
    waits_for_engine: bool = _engine(
        False, "--wait-for-engine", help="Serve while the engine is not there. See /ready."
    )
    trust_engine_vocabulary: bool = _engine(
        False, help="Take it that an engine which cannot decode has this model's vocabulary."
    )
    request_seconds: float = _engine(
        600.0,
        "--request-timeout",
        min=0.001,
        help="The seconds after which a completion is cancelled.",
    )
    skip_tokenizer_init: bool = _engine(False, help="Load no tokenizer: take and give only ids.")

    @property
    def engine(self) -> EngineSettings | None:
        if not self.engine_kind:
            return None
        return EngineSettings(
            kind=self.engine_kind, url=self.engine_url, api_key=self.engine_api_key
        )

    @property
    def media_hashes(self) -> MediaHashes:
        model = self.mm_hasher_model or self.source or self.model_names[0]
        return MediaHashes(algorithm=self.mm_hasher_algorithm, model=model)


def template_source(chat_template: str | None) -> str | None:
    if not chat_template or not os.path.isfile(chat_template):
        return chat_template
    path = Path(chat_template)
    if path.suffix.lower() != ".json":
        return read_text(path)
    # A chat_template.json or a tokenizer_config.json holds the template under a key.
    templates = templates_by_name(Folder(path.parent).json(path.name).get("chat_template"))
    if "default" not in templates:
        raise InvalidInput(f'{path} has no default "chat_template".', param="chat_template")
    return templates["default"]


def info_without_tokenizer(source: str, revision: str | None) -> ModelInfo:
    folder, file = locate(source, revision, inspecting=True)
    if file and holds_gguf(file):
        return gguf_info(source, read_metadata(file))
    config = tokenizer_config(folder)
    return read_info(source, folder, config, listed_tokens(config))


def sampling_defaults(
    generation_config: Mapping[str, Any], overrides: Mapping[str, Any] | None
) -> dict[str, Any]:
    merged = {**generation_config, **(overrides or {})}
    names = (*_FROM_MODEL, *(_PENALTIES & (overrides or {}).keys()))
    return {name: merged[name] for name in names if merged.get(name) is not None}
