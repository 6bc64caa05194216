"""The render routes: an OpenAI request to the ids and settings that an engine is given."""

import random
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from tokenlane.chat.message_cache import JsonMessages, JsonTools
from tokenlane.errors import InvalidInput
from tokenlane.prompt import Prompt, count_ids, ids_json, tools_of
from tokenlane.server.routing import Call, Route
from tokenlane.server.sampling import model_defaults, sampling_params
from tokenlane.server.wire import ChatRequest, CompletionRequest, Ids, Object, render_options
from tokenlane.service.prompts import Extras, Rendered
from tokenlane.service.service import Service

_Message = Annotated[Raw, Meta(extra_json_schema={"type": "object"})]
_Tools = Annotated[Raw, Meta(extra_json_schema={"type": ["array", "null"]})]


class RenderRequest(ChatRequest, kw_only=True):
    """A chat request. Its messages and tools are decoded only if they were not seen before."""

    if TYPE_CHECKING:
        messages: Any
        tools: Any
    else:
        messages: list[_Message]
        tools: _Tools = None


class Placeholder(Struct):
    offset: int
    length: int


class Features(Struct):
    """Where the images lie. With no `kwargs_data`, it carries no pixels."""

    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[Placeholder]]
    kwargs_data: None = None


class ParseContext(Struct):
    tools: _Tools
    tool_choice: str | Object
    parallel_tool_calls: bool | None
    include_reasoning: bool
    chat_template_kwargs: Object
    history_tool_call_cnt: int


class GenerateRequest(Struct, kw_only=True):
    request_id: str
    token_ids: Ids
    token_offsets: list[tuple[int, int]] | None
    features: Features | None
    content_parts: None = None
    sampling_params: Object
    model: str
    reasoning_ended: None = None
    reasoning_parser_kwargs: None = None
    return_token_ids: bool | None
    output_mode: Literal["tokens"] = "tokens"
    parse_context: ParseContext | None = None
    stream: bool
    stream_options: Object | None
    cache_salt: str | None
    priority: int
    kv_transfer_params: Object | None
    ec_transfer_params: Object | None
    dropped_messages: tuple[int, ...] | UnsetType = UNSET


async def chat_prompt(call: Call, request: ChatRequest) -> Rendered:
    service = call.service
    service.check_model(request.model)
    return await service.chat_prompt(
        request.messages,
        render_options(request),
        request.room(service.max_model_len),
        _extras(request),
        call.body_bytes,
    )


async def completion_prompts(call: Call, request: CompletionRequest) -> list[Rendered]:
    service = call.service
    service.check_model(request.model)
    room = request.room(service.max_model_len)
    return await service.text_prompts(request.prompts(), room, _extras(request), call.body_bytes)


def new_request_id(prefix: str, request: ChatRequest | CompletionRequest) -> str:
    return f"{prefix}-{request.request_id or format(random.getrandbits(64), '016x')}"


async def render_chat(call: Call, request: RenderRequest) -> GenerateRequest:
    """A chat request's prompt ids and sampling settings."""
    tools = request.tools
    request.messages = JsonMessages(map(bytes, request.messages))
    request.tools = None if tools is None else JsonTools(tools)
    rendered = await chat_prompt(call, request)
    result = _generate_request(call, request, rendered, new_request_id("chatcmpl", request))
    prefill = request.continue_final_message
    result.parse_context = ParseContext(
        tools,
        request.tool_choice or ("auto" if tools_of(rendered.prompt) else "none"),
        request.parallel_tool_calls,
        request.include_reasoning,
        {
            **(request.chat_template_kwargs or {}),
            "add_generation_prompt": not prefill and request.add_generation_prompt is not False,
            "continue_final_message": prefill,
        },
        rendered.earlier_calls,
    )
    return result


async def render_completion(call: Call, request: CompletionRequest) -> list[GenerateRequest]:
    """The ids and sampling settings of each prompt of a completion request."""
    request_id = new_request_id("cmpl", request)
    prompts = await completion_prompts(call, request)
    return [
        _generate_request(call, request, prompt, request_id + f"-{index}" * (len(prompts) > 1))
        for index, prompt in enumerate(prompts)
    ]


def _extras(request: ChatRequest | CompletionRequest) -> Extras:
    offsets = bool(request.return_token_offsets)
    return Extras(add_special_tokens=request.add_special_tokens, offsets=offsets)


def _generate_request(
    call: Call, request: ChatRequest | CompletionRequest, rendered: Rendered, request_id: str
) -> GenerateRequest:
    service, prompt = call.service, rendered.prompt
    if not (count := count_ids(prompt)):
        raise InvalidInput("The prompt is empty, so no reply can follow it.", param="prompt")
    call.metrics.prompt_tokens += count
    room = service.max_model_len and service.max_model_len - count
    return GenerateRequest(
        request_id=request_id,
        token_ids=Raw(ids_json(prompt)),
        token_offsets=rendered.offsets,
        features=_features(prompt) if prompt.media else None,
        sampling_params=sampling_params(request, _defaults_of(service), room),
        model=service.model_name,
        return_token_ids=request.return_token_ids,
        stream=bool(request.stream),
        stream_options=request.stream_options,
        cache_salt=request.cache_salt,
        priority=request.priority,
        kv_transfer_params=request.kv_transfer_params,
        ec_transfer_params=request.ec_transfer_params,
        dropped_messages=prompt.dropped or UNSET,
    )


@lru_cache(1)
def _defaults_of(service: Service) -> Object:
    return model_defaults(service.info.generation_config)


def _features(prompt: Prompt) -> Features:
    return Features(
        {"image": [item.hash for item in prompt.media]},
        {"image": [Placeholder(item.offset, item.length) for item in prompt.media]},
    )


ROUTES = [
    Route(
        "POST",
        "/v1/chat/completions/render",
        render_chat,
        RenderRequest,
        GenerateRequest,
        quick=True,
    ),
    Route(
        "POST",
        "/v1/completions/render",
        render_completion,
        CompletionRequest,
        list[GenerateRequest],
        quick=True,
    ),
]
