"""The routes under /v1/messages."""

from functools import partial

from tokenlane.api.fields import Object
from tokenlane.api.messages.read import CountTokensRequest, MessagesRequest, read_messages
from tokenlane.api.messages.write import MessageWriter, error_body
from tokenlane.api.render import GenerateRequest, render
from tokenlane.api.route import JSON_OR_EVENTS, Answer, Call, Route, count_tokens, plan_generation


async def create_message(call: Call, body: MessagesRequest) -> Answer:
    """The reply to a conversation in Anthropic's format, whole or streamed. It needs an engine."""
    request, toolbox = await read_messages(call, body)
    plan = await plan_generation(call, request)
    return Answer(plan, MessageWriter(call, body, plan, toolbox), is_stream=bool(body.stream))


async def count_message_tokens(call: Call, body: CountTokensRequest) -> Object:
    """The number of tokens in the prompt of a Messages request."""
    request, _ = await read_messages(call, body)
    count: Object = {"input_tokens": await count_tokens(call, request)}
    if b"anthropic-beta" in call.headers or body.context_management:
        count["context_management"] = None
    return count


async def render_message(call: Call, body: CountTokensRequest) -> GenerateRequest:
    """A Messages request's prompt ids and sampling settings."""
    request, _ = await read_messages(call, body)
    [result] = await render(call, body, request, f"msg_{call.request_id}")
    return result


_route = partial(Route, "POST", error_body=error_body)
ROUTES = [
    _route("/v1/messages", create_message, MessagesRequest, Object, media_types=JSON_OR_EVENTS),
    _route("/v1/messages/count_tokens", count_message_tokens, CountTokensRequest, Object),
    _route("/v1/messages/render", render_message, CountTokensRequest, GenerateRequest),
]
