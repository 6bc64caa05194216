"""The routes that take a chat or a completion body: to generate, and to see the prompt."""

from functools import partial

import msgspec
from msgspec import Struct

from tokenlane.api.completions.read import (
    ChatRequest,
    CompletionRequest,
    read_chat,
    read_completion,
)
from tokenlane.api.completions.write import Completion, CompletionWriter, completion_id
from tokenlane.api.ignored import name_ignored_in
from tokenlane.api.render import GenerateRequest, render
from tokenlane.api.route import JSON_OR_EVENTS, Answer, Call, Route, plan_generation
from tokenlane.generation.plan import Plan
from tokenlane.generation.prompts import PromptLimits
from tokenlane.generation.request import GenerationRequest, Texts
from tokenlane.tokenizer.tokenizer import core_of


class AppliedTemplate(Struct):
    prompt: str


async def chat_completion(call: Call, body: ChatRequest) -> Answer:
    """The reply to a conversation, whole or streamed. It needs an engine."""
    plan = await plan_generation(call, read_chat(body, call.body_bytes))
    return Answer(plan, CompletionWriter(call, body, plan), is_stream=bool(body.stream))


async def text_completion(call: Call, body: CompletionRequest) -> Answer:
    """What follows each prompt of text or ids, whole or streamed. It needs an engine."""
    plan = await plan_generation(call, read_completion(body, call.body_bytes))
    writer = CompletionWriter(call, body, plan, await echoes_of(call, plan))
    return Answer(plan, writer, is_stream=bool(body.stream))


async def render_chat(call: Call, body: ChatRequest) -> GenerateRequest:
    """A chat request's prompt ids and sampling settings."""
    request = read_chat(body, call.body_bytes)
    [result] = await _render(call, body, request)
    return result


async def render_completion(call: Call, body: CompletionRequest) -> list[GenerateRequest]:
    """The ids and sampling settings of each prompt of a completion request."""
    return await _render(call, body, read_completion(body, call.body_bytes))


async def _render(
    call: Call, body: ChatRequest | CompletionRequest, request: GenerationRequest
) -> list[GenerateRequest]:
    results = await render(call, body, request, completion_id(call, body))
    if body.stream_options:
        for result in results:
            result.stream_options = msgspec.to_builtins(body.stream_options)
    return results


async def apply_template(call: Call, body: ChatRequest) -> AppliedTemplate:
    """A chat's prompt as text. A BOS that encoding adds again is left out, as in llama.cpp."""
    call.model.check_model(body.model)
    [rendered] = await call.model.render(read_chat(body, call.body_bytes).input, PromptLimits())
    name_ignored_in(call, rendered)
    core = core_of(call.model.renderer.tokenizer)
    bos = "".join(map(core.spelling, core.pipeline.prefix_ids))
    return AppliedTemplate(rendered.prompt.text.removeprefix(bos))


async def echoes_of(call: Call, plan: Plan) -> list[str]:
    """The text of each prompt, if the request asks for that."""
    source = plan.request.input
    if not (isinstance(source, Texts) and source.echo):
        return []
    skip = plan.request.stops.skip_special_tokens
    return [await call.model.detokenize(list(each.prompt.ids), skip) for each in plan.prompts]


_route = partial(Route, "POST")
_generating = partial(_route, response=Completion, media_types=JSON_OR_EVENTS)
ROUTES = [
    _generating("/v1/chat/completions", chat_completion, ChatRequest),
    _generating("/v1/completions", text_completion, CompletionRequest),
    _route("/v1/chat/completions/render", render_chat, ChatRequest, GenerateRequest),
    _route("/v1/completions/render", render_completion, CompletionRequest, list[GenerateRequest]),
    _route("/apply-template", apply_template, ChatRequest, AppliedTemplate),
]
