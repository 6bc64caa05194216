"""The routes that the page calls. Those under /page/ are its own, and change with it."""

from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct, convert
from msgspec.structs import replace

from tokenlane.api.completions.read import ChatRequest, CompletionRequest
from tokenlane.api.completions.write import Completion, CompletionWriter
from tokenlane.api.errors import HttpError
from tokenlane.api.fields import Count, TokenId
from tokenlane.api.ignored import FIELDS_HEADER, name_ignored, name_ignored_in
from tokenlane.api.route import JSON_OR_EVENTS, Answer, Call, Route, plan_generation
from tokenlane.api.tokenize.vllm import TokenizeRequest, tokenized
from tokenlane.errors import InvalidInput
from tokenlane.generation.episodes.sequences import sequence_of, turns_by_sequence
from tokenlane.generation.model import ServedModel
from tokenlane.generation.prompts import PromptLimits, Rendered
from tokenlane.generation.request import Chat, Fit, GenerationRequest, Texts
from tokenlane.pool.pool import HEAVY, run
from tokenlane.prompt import Prompt, count_ids
from tokenlane.server.page import episodes, left_out, views
from tokenlane.server.page.pasted import Pasted, Reading, read_pasted
from tokenlane.server.page.protocols import Protocol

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
    # Whether to show the conversation as training examples, and which of those.
    training: bool = False
    example: Count = 0


class PageOutput(Pasted, kw_only=True):
    # What a model wrote in answer to the pasted request.
    output: str


class PageEpisode(Struct):
    # With no id, the answer has no sequences, and only shows that the server keeps episodes.
    id: Annotated[str, Meta(max_length=256)]
    sequence: Count = 0


class Rival(Struct):
    """Another protocol that a body may be for, and that gives it another prompt."""

    protocol: Protocol
    count: int


class PageView(Struct):
    model: str
    max_model_len: int | None
    has_engine: bool
    tokens: views.Tokens
    protocol: Protocol | None = None
    # What in the body points to that protocol.
    signs: list[str] = []
    rival: Rival | None = None
    left_out: list[str] = []
    # Why the server would not take this request.
    refusal: str | None = None
    # Only the first of a request's prompts is shown.
    prompt_count: int = 1
    cache_salt: str | None = None
    reply: views.ParsedOutput | None = None
    # `tokens` are those of the chosen example or sequence.
    examples: list[views.ExampleLine] = []
    split_causes: list[str] = []
    sequences: list[episodes.SequenceLine] = []
    chosen: int = 0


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
    """For the page: the prompt of a request body in any protocol, or a training example of it."""
    model = call.model
    reading = await read_pasted(call, body)
    request = reading.request
    if body.training:
        return _with_reading(await _view_of_example(call, request, body.example), call, reading)
    rendered, refusal = await _planned_prompt(model, request)
    name_ignored_in(call, rendered)
    prompt = rendered.prompt
    source = request.input
    has_shares = not source.add_special_tokens and request.fit.truncate is None
    shown = await run(model.pool, views.view_prompt, prompt, has_shares, chars=HEAVY)
    view = replace(
        _view(model, shown),
        rival=await _rival(call, body, reading.verdict.rival, prompt),
        left_out=list(left_out.missing_from(prompt, reading)),
        refusal=refusal,
        prompt_count=len(source.prompts) if isinstance(source, Texts) else 1,
        cache_salt=source.cache_salt,
    )
    return _with_reading(view, call, reading)


async def view_output(call: Call, body: PageOutput) -> PageView:
    """For the page: a model's raw output as tokens, and as reasoning, content and calls."""
    model = call.model
    reading = await read_pasted(call, body)
    request = reading.request
    [rendered] = await model.render(_chat_of(request, "Parsing an output"), _SHOWN)
    name_ignored_in(call, rendered)
    prompt = rendered.prompt
    output = Texts(size=call.body_bytes, prompts=[body.output], param="output")
    ids = (await _prompt(model, output)).ids
    reply = await run(model.pool, views.read_reply, prompt, ids, request.stops, chars=HEAVY)
    return _with_reading(replace(await _view_of_ids(model, ids), reply=reply), call, reading)


def episode_route(server_count: int) -> Route:
    async def view_episode(call: Call, body: PageEpisode) -> PageView:
        """For the page: an episode's sequences and forks, and the tokens of one sequence."""
        episodes.check_keeps_episodes(call.model, server_count)
        return await _view_of_episode(call.model, body)

    return Route("POST", "/page/episode", view_episode, PageEpisode, PageView)


async def send(call: Call, body: Pasted) -> Answer:
    """For the page: one reply to a request body in any protocol, as a completion's chunks."""
    request = (await read_pasted(call, body)).request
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
) -> tuple[Rendered, str | None]:
    """The prompt that the engine would get, or else the whole prompt and why it is refused."""
    refusal = None
    try:
        plan = await model.plan(request)
        rendered = plan.prompts[0]
    except InvalidInput as error:
        refusal = str(error)
        rendered = (await model.prompts_to_count(replace(request, fit=Fit())))[0]
    if model.link and not refusal:
        try:
            plan.check_can_generate()
        except InvalidInput as error:
            refusal = str(error)
    _SHOWN.check(count_ids(rendered.prompt), "body")
    return rendered, refusal


async def _rival(
    call: Call, body: Pasted, protocol: Protocol | None, shown: Prompt
) -> Rival | None:
    if protocol is None:
        return None
    # What this reading ignores must not be named beside the one that is shown.
    trial = Call(call.model, [])
    trial.body_bytes = call.body_bytes
    with suppress(InvalidInput, HttpError):
        reading = await read_pasted(trial, Pasted(body.body, protocol))
        rendered, _ = await _planned_prompt(call.model, reading.request)
        if rendered.prompt.ids != shown.ids:
            return Rival(protocol, count_ids(rendered.prompt))
    return None


def _with_reading(view: PageView, call: Call, reading: Reading) -> PageView:
    return replace(
        view,
        protocol=reading.verdict.protocol,
        signs=reading.verdict.signs,
        left_out=[*left_out.named_in_headers(call), *view.left_out],
    )


async def _view_of_example(call: Call, request: GenerationRequest, index: int) -> PageView:
    model = call.model
    chat = await model.as_served(_chat_of(request, "A training mask"))
    whole = replace(chat, add_generation_prompt=False, continue_final_message=False)
    limit = min(request.fit.max_prompt_tokens or MAX_SHOWN, MAX_SHOWN)
    fit = replace(request.fit, max_prompt_tokens=limit)
    found = await run(model.pool, views.view_examples, whole, fit, index, chars=HEAVY)
    name_ignored(call, FIELDS_HEADER, found.ignored_fields)
    view = _view(model, found.tokens)
    return replace(view, examples=found.lines, split_causes=found.causes, chosen=found.chosen)


async def _view_of_episode(model: ServedModel, body: PageEpisode) -> PageView:
    episode = model.episodes.get(model.episode_name(body.id)) if body.id else None
    if episode is None or not episode.turns:
        return await _view_of_ids(model, [])
    # An episode may grow at any await, so all of it is read before the first.
    turns = turns_by_sequence(episode)
    lines = episodes.sequence_lines(episode, turns)
    chosen = min(body.sequence, len(lines) - 1)
    _SHOWN.check(lines[chosen].count, "sequence")
    sequence = sequence_of(turns[chosen], None)
    inherited = episodes.inherited_replies(turns[chosen][0])
    view = await _view_of_ids(model, sequence["token_ids"])
    view.tokens.mask = sequence["mask"]
    view.tokens.logprobs = sequence["logprobs"]
    view.tokens.replies = convert(sequence["turns"], list[views.Reply])
    view.tokens.inherited = inherited
    return replace(view, sequences=lines, chosen=chosen)


async def _prompt(model: ServedModel, source: Texts) -> Prompt:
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
