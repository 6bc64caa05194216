"""The two routes that generate."""

from tokenlane.api.completions.bodies import ChatRequest, CompletionRequest
from tokenlane.api.completions.read import read_chat, read_completion
from tokenlane.api.completions.write import Completion, CompletionWriter
from tokenlane.api.route import JSON_OR_EVENTS, Answer, Call, Route, plan_generation
from tokenlane.generation.plan import Plan
from tokenlane.generation.request import Texts


async def chat_completion(call: Call, body: ChatRequest) -> Answer:
    """The reply to a conversation, whole or streamed. It needs an engine."""
    plan = await plan_generation(call, read_chat(body, call.body_bytes))
    return Answer(plan, CompletionWriter(call, body, plan), is_stream=bool(body.stream))


async def text_completion(call: Call, body: CompletionRequest) -> Answer:
    """What follows each prompt of text or ids, whole or streamed. It needs an engine."""
    plan = await plan_generation(call, read_completion(body, call.body_bytes))
    writer = CompletionWriter(call, body, plan, await echoes_of(call, plan))
    return Answer(plan, writer, is_stream=bool(body.stream))


async def echoes_of(call: Call, plan: Plan) -> list[str]:
    """The text of each prompt, if the request asks for that."""
    source = plan.request.input
    if not (isinstance(source, Texts) and source.echo):
        return []
    skip = plan.request.stops.skip_special_tokens
    return [await call.model.detokenize(list(each.prompt.ids), skip) for each in plan.prompts]


ROUTES = [
    Route(
        "POST",
        "/v1/chat/completions",
        chat_completion,
        ChatRequest,
        Completion,
        media_types=JSON_OR_EVENTS,
    ),
    Route(
        "POST",
        "/v1/completions",
        text_completion,
        CompletionRequest,
        Completion,
        media_types=JSON_OR_EVENTS,
    ),
]
