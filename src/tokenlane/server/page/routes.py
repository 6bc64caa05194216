"""The routes that the page calls. Those under /page/ are its own, and change with it."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from tokenlane.api.completions.read import ChatRequest, CompletionRequest
from tokenlane.api.completions.write import Completion, CompletionWriter
from tokenlane.api.fields import TokenId
from tokenlane.api.route import JSON_OR_EVENTS, Answer, Call, Route, plan_generation
from tokenlane.api.tokenize.vllm import TokenizeRequest, tokenized
from tokenlane.errors import InvalidInput
from tokenlane.generation.model import ServedModel
from tokenlane.generation.prompts import PromptLimits
from tokenlane.generation.request import Chat, Fit, GenerationRequest, Texts
from tokenlane.pool.pool import HEAVY, run
from tokenlane.prompt import Prompt, count_ids
from tokenlane.server.page import views
from tokenlane.server.page.pasted import Pasted, Protocol, read_pasted

# `/tokens` gives an object for each token, and so it gives fewer than the page can show.
MAX_LISTED = 20_000
MAX_SHOWN = 1_000_000
# Viewing an id costs about as much as encoding this many characters.
_CHARS_PER_ID = 16
_SHOWN = PromptLimits(Fit(max_prompt_tokens=MAX_SHOWN))


class TokensResponse(Struct):
    """`tokens` holds at most the first 20,000, and `count` is of all."""

    model: str
    count: int
    max_model_len: int | None
    tokens: list[views.TokenView]


class PageText(Struct):
    text: str


class PageIds(Struct):
    ids: Annotated[list[TokenId], Meta(max_length=MAX_SHOWN)]


class PageRequest(Pasted, kw_only=True):
    # Whether to show the conversation as a training example.
    training: bool = False


class PageOutput(Pasted, kw_only=True):
    # What a model wrote in answer to the pasted request.
    output: str


class PageView(Struct):
    model: str
    max_model_len: int | None
    has_engine: bool
    tokens: views.Tokens
    protocol: Protocol | None = None
    # Why the server would not take this request.
    refusal: str | None = None
    # Only the first of a request's prompts is shown.
    prompt_count: int = 1
    cache_salt: str | None = None
    reply: views.ParsedOutput | None = None


async def tokens(call: Call, request: TokenizeRequest) -> TokensResponse:
    """As `/tokenize`, with each token's text and bytes. A list of prompts is shown end to end."""
    prompts = [result.prompt for result in await tokenized(call, request)]
    ids: list[int] = []
    for prompt in prompts:
        ids += prompt.ids[: MAX_LISTED - len(ids)]
    model = call.model
    listed = await run(model.pool, views.view_each, ids, chars=64 * len(ids))
    count = sum(map(count_ids, prompts))
    return TokensResponse(model.name, count, model.facts.context, listed)


async def view_text(call: Call, body: PageText) -> PageView:
    """For the page: the tokens of a text."""
    source = Texts(size=call.body_bytes, prompts=[body.text], add_special_tokens=True)
    return await _view_of_ids(call.model, (await _prompt(call.model, source)).ids)


async def view_ids(call: Call, body: PageIds) -> PageView:
    """For the page: the tokens that have these ids."""
    source = Texts(size=call.body_bytes, prompts=[body.ids], param="ids")
    return await _view_of_ids(call.model, (await _prompt(call.model, source)).ids)


async def view_request(call: Call, body: PageRequest) -> PageView:
    """For the page: the prompt of a request body in any protocol, or its training example."""
    model = call.model
    request, protocol = await read_pasted(call, body)
    source = request.input
    refusal = None
    if body.training:
        chat = _chat_of(request, "A training mask")
        whole = replace(
            chat,
            add_generation_prompt=False,
            continue_final_message=False,
            add_special_tokens=False,
        )
        shown = await run(model.pool, views.view_example, await _prompt(model, whole), chars=HEAVY)
    else:
        prompt, refusal = await _planned_prompt(model, request)
        has_shares = not source.add_special_tokens and request.fit.truncate is None
        shown = await run(model.pool, views.view_prompt, prompt, has_shares, chars=HEAVY)
    return replace(
        _view(model, shown),
        protocol=protocol,
        refusal=refusal,
        prompt_count=len(source.prompts) if isinstance(source, Texts) else 1,
        cache_salt=source.cache_salt,
    )


async def view_output(call: Call, body: PageOutput) -> PageView:
    """For the page: a model's raw output as tokens, and as reasoning, content and calls."""
    model = call.model
    request, _ = await read_pasted(call, body)
    prompt = await _prompt(model, _chat_of(request, "Parsing an output"))
    output = Texts(size=call.body_bytes, prompts=[body.output], param="output")
    ids = (await _prompt(model, output)).ids
    reply = await run(model.pool, views.read_reply, prompt, ids, request.stops, chars=HEAVY)
    return replace(await _view_of_ids(model, ids), reply=reply)


async def send(call: Call, body: Pasted) -> Answer:
    """For the page: one reply to a request body in any protocol, as a completion's chunks."""
    request, _ = await read_pasted(call, body)
    source = request.input
    # The writer reads from a body only how to answer.
    written: ChatRequest | CompletionRequest
    if isinstance(source, Texts):
        written = CompletionRequest(prompt="", stream=True, return_token_ids=True)
        source = replace(source, prompts=source.prompts[:1])
    else:
        written = ChatRequest(messages=[], stream=True, return_token_ids=True)
    plan = await plan_generation(call, replace(request, input=source, n=1))
    return Answer(plan, CompletionWriter(call, written, plan), is_stream=True)


async def _planned_prompt(
    model: ServedModel, request: GenerationRequest
) -> tuple[Prompt, str | None]:
    """The prompt that the engine would get, or else the whole prompt and why it is refused."""
    try:
        plan = await model.plan(request)
        if model.link:
            plan.check_can_generate()
    except InvalidInput as refusal:
        return await _prompt(model, request.input), str(refusal)
    prompt = plan.prompts[0].prompt
    _SHOWN.check(count_ids(prompt), "body")
    return prompt, None


async def _prompt(model: ServedModel, source: Chat | Texts) -> Prompt:
    return (await model.render(source, _SHOWN))[0].prompt


def _chat_of(request: GenerationRequest, purpose: str) -> Chat:
    if not isinstance(request.input, Chat):
        raise InvalidInput(f"{purpose} needs a request with messages, not a prompt.", param="body")
    return request.input


async def _view_of_ids(model: ServedModel, ids: list[int]) -> PageView:
    return _view(model, await run(model.pool, views.view_ids, ids, chars=_CHARS_PER_ID * len(ids)))


def _view(model: ServedModel, shown: views.Tokens) -> PageView:
    return PageView(model.name, model.facts.context, model.link is not None, shown)


ROUTES = [
    Route("POST", "/tokens", tokens, TokenizeRequest, TokensResponse),
    Route("POST", "/page/text", view_text, PageText, PageView),
    Route("POST", "/page/ids", view_ids, PageIds, PageView),
    Route("POST", "/page/request", view_request, PageRequest, PageView),
    Route("POST", "/page/output", view_output, PageOutput, PageView),
    Route("POST", "/page/send", send, Pasted, Completion, media_types=JSON_OR_EVENTS),
]
