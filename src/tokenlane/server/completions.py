"""OpenAI's two routes that generate."""

from tokenlane.errors import InvalidInput
from tokenlane.server.answer import Answer
from tokenlane.server.render import chat_prompt, completion_prompts, new_request_id
from tokenlane.server.routing import Call, Route
from tokenlane.server.shapes import Completion
from tokenlane.server.wire import ChatRequest, CompletionRequest
from tokenlane.server.wishes import (
    ChatCompletionRequest,
    TextCompletionRequest,
    in_request_terms,
    wishes_of,
)
from tokenlane.service.completion import engine_of
from tokenlane.service.ids_only import id_prompt
from tokenlane.service.jobs import chat_jobs, id_limit, text_jobs
from tokenlane.service.service import needs_tokenizer

_MEDIA_TYPES = ("application/json", "text/event-stream")


async def chat_completion(call: Call, request: ChatRequest) -> Answer:
    """The reply to a conversation, whole or streamed. It needs an engine."""
    service = call.service
    engine_of(service)
    if service.tokenizer is None:
        raise needs_tokenizer("A chat", "messages")
    wishes = wishes_of(request, service.info.generation_config)
    prompt = (await chat_prompt(call, request)).prompt
    is_named = isinstance(request.tool_choice, dict)
    must_call = is_named or request.tool_choice == "required"
    single_call = is_named or request.parallel_tool_calls is False
    try:
        jobs = await chat_jobs(
            service,
            prompt,
            wishes,
            must_call=must_call,
            single_call=single_call,
            prefilled=request.continue_final_message,
        )
    except InvalidInput as error:
        raise in_request_terms(error, request) from None
    return _counted(call, Answer(service, request, new_request_id("chatcmpl", request), jobs))


async def text_completion(call: Call, request: CompletionRequest) -> Answer:
    """What follows each prompt of text or ids, whole or streamed. It needs an engine."""
    service = call.service
    engine_of(service)
    wishes = wishes_of(request, service.info.generation_config)
    if service.tokenizer:
        prompts = [rendered.prompt for rendered in await completion_prompts(call, request)]
    else:
        service.check_model(request.model)
        room, limit = request.room(service.max_model_len), id_limit(service)
        prompts = [id_prompt(given, room, limit) for given in request.prompts()]
    try:
        jobs = await text_jobs(service, prompts, wishes)
    except InvalidInput as error:
        raise in_request_terms(error, request) from None
    echoes = []
    for prompt in prompts if request.echo else ():
        echoes += [
            await service.detokenize(list(prompt.ids), request.skip_special_tokens)
        ] * wishes.n
    return _counted(call, Answer(service, request, new_request_id("cmpl", request), jobs, echoes))


def _counted(call: Call, answer: Answer) -> Answer:
    call.metrics.prompt_tokens += answer.prompt_tokens
    return answer


ROUTES = [
    Route("POST", path, handler, request, Completion, media_types=_MEDIA_TYPES)
    for path, handler, request in (
        ("/v1/chat/completions", chat_completion, ChatCompletionRequest),
        ("/v1/completions", text_completion, TextCompletionRequest),
    )
]
