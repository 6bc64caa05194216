"""The routes under /v1/responses."""

from functools import partial

from tokenlane.api.fields import Object
from tokenlane.api.render import GenerateRequest, render
from tokenlane.api.responses.read import ResponsesRequest, read_responses
from tokenlane.api.responses.write import ResponseWriter, error_body
from tokenlane.api.route import JSON_OR_EVENTS, Answer, Call, Route, count_tokens, plan_generation


async def create_response(call: Call, body: ResponsesRequest) -> Answer:
    """The reply to a Responses request, whole or streamed. It needs an engine."""
    request, toolbox = await read_responses(call, body)
    plan = await plan_generation(call, request)
    return Answer(plan, ResponseWriter(call, body, plan, toolbox), is_stream=bool(body.stream))


async def count_input_tokens(call: Call, body: ResponsesRequest) -> Object:
    """The number of tokens in the prompt of a Responses request."""
    request, _ = await read_responses(call, body)
    return {"object": "response.input_tokens", "input_tokens": await count_tokens(call, request)}


async def render_response(call: Call, body: ResponsesRequest) -> GenerateRequest:
    """A Responses request's prompt ids and sampling settings."""
    request, _ = await read_responses(call, body)
    [result] = await render(call, body, request, body.request_id or f"resp_{call.request_id}")
    return result


_route = partial(Route, "POST", request=ResponsesRequest, error_body=error_body)
ROUTES = [
    _route("/v1/responses", create_response, response=Object, media_types=JSON_OR_EVENTS),
    _route("/v1/responses/input_tokens", count_input_tokens, response=Object),
    _route("/v1/responses/render", render_response, response=GenerateRequest),
]
