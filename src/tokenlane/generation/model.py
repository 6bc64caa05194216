"""`ServedModel`: one model's renderer, pool and engine, under an operator's settings."""

import copy
import hashlib
import hmac
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cached_property, partial
from typing import Self, TypeVar

from msgspec.structs import replace

from tokenlane.chat.media.layouts import find_layout
from tokenlane.chat.renderer import Renderer
from tokenlane.engines.engine import BaseEngine
from tokenlane.engines.table import NAMES, REMOTE_ENGINES, make_engine
from tokenlane.errors import EngineError, InvalidInput, TokenlaneError, Unavailable, UnknownModel
from tokenlane.generation import prompts
from tokenlane.generation.constraint import Constraints, needs_constraint, without_barred_tools
from tokenlane.generation.counts import Counts
from tokenlane.generation.encoder_inputs import renderer_for
from tokenlane.generation.engine_link import Deadlines, EngineLink
from tokenlane.generation.episodes.episode import Episode, Options
from tokenlane.generation.episodes.store import Episodes, Name
from tokenlane.generation.episodes.turn import NextTurn, next_turn
from tokenlane.generation.plan import ModelFacts, Plan
from tokenlane.generation.prompts import PromptLimits, Rendered
from tokenlane.generation.remote_images import with_images
from tokenlane.generation.request import (
    Chat,
    GenerationRequest,
    Texts,
    check_ids_only,
    check_prompt_count,
    check_values,
    needs_tokenizer,
)
from tokenlane.generation.run import Generation
from tokenlane.generation.settings import Settings, info_without_tokenizer, sampling_defaults
from tokenlane.generation.updates import Receiver
from tokenlane.grammar.bad_words import BadWords
from tokenlane.grammar.compiler import GrammarCompiler, warm_up, with_own_caches
from tokenlane.model.encoder_config import read_encoder_config
from tokenlane.model.pipeline import MAX_TOKEN_ID
from tokenlane.pool.pool import HEAVY, TokenizerPool, run
from tokenlane.prompt import count_ids
from tokenlane.tokenizer.tokenizer import core_of

_Source = TypeVar("_Source", bound=Chat | Texts)
# An engine and a router see a key's salt. These rounds make it slow to try guesses against it.
_SALT_ROUNDS = 100_000


class ServedModel:
    """Use it as `async with model`. With no renderer and no pool, it takes and gives only ids."""

    def __init__(
        self, renderer: Renderer | None, pool: TokenizerPool | None, settings: Settings
    ) -> None:
        self._renderer = renderer
        self._pool = pool
        self.settings = settings
        self.name = settings.model_names[0]
        self.tokenizer = renderer.tokenizer if renderer else None
        source = settings.source or self.name
        if self.tokenizer:
            self.info = core_of(self.tokenizer).info
            self._id_limit = self.tokenizer.vocab_size
        else:
            self.info = info_without_tokenizer(source, settings.revision)
            self._id_limit = self.info.logit_width or MAX_TOKEN_ID
        is_local = settings.engine_kind == "local"
        self.encoder = read_encoder_config(self.info, guesses_pooling=is_local)
        if renderer and settings.engine:
            renderer_for(renderer, self.encoder)  # Otherwise the first request would build it.
        models_own = self.info.generation_config if settings.sampling_source == "auto" else {}
        self.facts = ModelFacts(
            self.tokenizer,
            frozenset(self.info.end_ids),
            settings.max_model_len or self.info.context_length,
            sampling_defaults(models_own, settings.generation_config),
            (settings.generation_config or {}).get("max_new_tokens"),
        )
        self._own_context = self.facts.context
        self.link: EngineLink | None = None
        if chosen := settings.engine:
            engine = partial(
                make_engine,
                chosen.kind,
                chosen.url,
                chosen.api_key,
                source,
                settings.revision,
                settings.trust_engine_vocabulary,
            )
            self.link = EngineLink(engine, self.tokenizer, self._limit_context)
        self.counts = Counts()
        self.deadlines = Deadlines(settings.request_seconds)
        self.episodes = Episodes(settings.episode_memory_mib << 20, settings.episode_idle_timeout)
        takes_images = find_layout(self.info) is not None
        self._looks_for_images = takes_images or bool(settings.allowed_media_domains)
        self._open = AsyncExitStack()
        self._compiler = GrammarCompiler(self.tokenizer)
        self._key_salt: bytes | None = None
        # Whether other keys use the same cache of the engine's, because it takes no salt.
        self.shares_engine_cache = False
        # This model, and all that `for_keys` has made of it.
        self._views = [self]

    def for_keys(self, keys: Collection[str]) -> dict[str, Self]:
        """The model as each API key sees it. They share all but what is cached of requests.

        A salt depends on its key alone, so all servers before one engine agree on it.
        """
        views = {key: copy.copy(self) for key in keys}
        is_unsalted = self.link is not None and not self.link.engine.takes_cache_salt
        for key, view in views.items():
            secret = key.encode(errors="surrogateescape")
            view._key_salt = hashlib.pbkdf2_hmac("sha256", secret, b"tokenlane", _SALT_ROUNDS)
            view.shares_engine_cache = is_unsalted and len(views) > 1
            vars(view).pop("_constraints", None)
        self._views += views.values()
        return views

    def salt_for(self, cache_salt: str | None) -> str | None:
        """The salt of a request that has this one of its own. No other key can arrive at it."""
        if self._key_salt is None:
            return cache_salt
        return hmac.digest(self._key_salt, (cache_salt or "").encode(), "sha256").hex()

    def episode_name(self, episode_id: str) -> Name:
        """Each key has its own ids, so none can tell which are in use by another."""
        return self._key_salt, episode_id

    def open_episode(self, episode_id: str, options: Options) -> Episode:
        core = core_of(self.renderer.tokenizer)
        if self.link is None:
            self.check_engine()
        return self.episodes.open(self.episode_name(episode_id), options, core)

    async def __aenter__(self) -> Self:
        self.deadlines.reopen()
        async with AsyncExitStack() as stack:
            if self._pool:
                await stack.enter_async_context(self._pool)
            if self.link and self.tokenizer:
                warm_up(self._compiler)
            if self.link:
                stack.push_async_callback(self.link.close)
                if self.settings.waits_for_engine:
                    self.link.start_when_it_can()
                else:
                    await self.link.start()
            self._open = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.deadlines.shut_down_in(0)
        await self._open.aclose()

    @cached_property
    def renderer(self) -> Renderer:
        if self._renderer is None:
            raise needs_tokenizer("This request")
        return self._renderer

    @cached_property
    def pool(self) -> TokenizerPool:
        if self._pool is None:
            raise needs_tokenizer("This request")
        return self._pool

    @property
    def adapters(self) -> Sequence[str]:
        return self.link.engine.adapters if self.link else ()

    async def refresh(self) -> None:
        """Ask the engine again for its adapters and its context, if it is there."""
        if self.link:
            with suppress(Unavailable):
                await self.link.probe()

    def serves(self, name: str | None) -> bool:
        return not name or name in self.settings.model_names or name in self.adapters

    def check_model(self, name: str | None) -> str | None:
        """Refuse a name that is not served. Give it back if it is an adapter's."""
        if not name or name in self.settings.model_names:
            return None
        if name in self.adapters:
            return name
        raise UnknownModel(
            f"The model {name!r:.100} is not served here. Use {self.name!r}, or leave the model "
            "out.",
            param="model",
        )

    async def plan(
        self,
        request: GenerationRequest,
        prompt_ids: list[list[int]] | None = None,
        *,
        episode: Episode | None = None,
    ) -> Plan:
        """The one place where a request is checked against the model.

        Whoever has the prompts' ids already passes them, and nothing is rendered again. An empty
        list stands for a prompt that is not known, or no longer matters.
        """
        adapter = self.check_model(request.model)
        if self.tokenizer is None:
            check_ids_only(request)
        check_values(request, self._id_limit)
        source = request.input
        turn = None
        if episode:
            turn = await self._next_turn(episode, request, self._limits(request))
            self.episodes.check_room(turn.new_bytes)
            rendered = [turn.rendered]
        elif prompt_ids is None:
            rendered = await self.render(source, self._limits(request))
        else:
            size = self._size_with_template(source) + 4 * sum(map(len, prompt_ids))
            rendered = await run(self.pool, prompts.adopt_ids, source, prompt_ids, chars=size)
        plan = Plan(request, self.facts, rendered, adapter=adapter, turn=turn)
        if prompt_ids is not None and not any(prompt_ids):
            return plan
        _check_room(plan)
        if request.bad_words:
            size = sum(8 * len(word) + 512 for word in request.bad_words)
            words = await run(self.pool, _bad_words, request.bad_words, chars=size)
            plan = replace(plan, bad_words=words)
        if needs_constraint(request, rendered[0].prompt):
            constraint = await self._constraints.of(request, rendered[0].prompt)
            if prompt_ids is None and (narrowed := without_barred_tools(request, constraint)):
                return await self.plan(narrowed, episode=episode)
            plan = replace(plan, constraint=constraint)
        return plan

    async def prompts_to_count(
        self, request: GenerationRequest, episode: Episode | None = None
    ) -> list[Rendered]:
        """The prompts that generation would have. One may be longer than fits."""
        self.check_model(request.model)
        drops_turns = request.fit.overflow == "drop_oldest"
        limits = self._limits(request) if drops_turns else PromptLimits()

        async def render(request: GenerationRequest) -> list[Rendered]:
            if episode:
                return [(await self._next_turn(episode, request, limits)).rendered]
            return await self.render(request.input, limits)

        rendered = await render(request)
        if isinstance(request.input, Chat) and request.input.bars_tools:
            prompt = rendered[0].prompt
            if needs_constraint(request, prompt):
                constraint = await self._constraints.of(request, prompt)
                if narrowed := without_barred_tools(request, constraint):
                    return await render(narrowed)
        return rendered

    async def render(self, source: Chat | Texts, limits: PromptLimits) -> list[Rendered]:
        """The prompt of a chat, or one for each text."""
        if isinstance(source, Texts):
            return await self._encode(self._salted(source), limits)
        chat = await self.as_served(source)
        size = self._size_with_template(chat)
        return [await run(self.pool, prompts.render_chat, chat, limits, chars=size)]

    async def detokenize(self, ids: list[int], skip_special_tokens: bool) -> str:
        [text] = await self.detokenize_each([ids], skip_special_tokens, "tokens")
        return text

    async def detokenize_each(
        self, lists: list[list[int]], skip_special_tokens: bool, param: str
    ) -> list[str]:
        check_prompt_count(len(lists), param)
        size = 4 * sum(map(len, lists))
        return await run(
            self.pool, prompts.detokenize, lists, skip_special_tokens, param, chars=size
        )

    def check_engine(self) -> BaseEngine:
        if self.link is None:
            raise InvalidInput(
                "This server has no engine, so it cannot generate. Start it with --engine local, "
                f"or with --engine-url and another --engine. There are: {NAMES}."
            )
        return self.link.started()

    @asynccontextmanager
    async def engine_at_work(self) -> AsyncIterator[None]:
        """Give one call to the engine a deadline, and count it if it fails."""
        try:
            async with self.deadlines.watch():
                yield
        except TokenlaneError as error:
            self.counts.engine_failures += isinstance(error, EngineError)
            raise

    def generation(self, plan: Plan, headers: Mapping[str, str], receiver: Receiver) -> Generation:
        """`headers` go to the engine with each of the plan's replies."""
        engine = self.check_engine()
        if self._key_salt and engine.takes_cache_salt:
            request = replace(plan.request, input=self._salted(plan.request.input))
            plan = replace(plan, request=request)
        return Generation(engine, plan, self.counts, self.deadlines, headers, receiver)

    @cached_property
    def _constraints(self) -> Constraints:
        # With no engine, a grammar is only written out, for vLLM.
        notation = self.link.engine.call_grammar if self.link else "structural_tag"
        return Constraints(self.renderer.tokenizer, notation, with_own_caches(self._compiler))

    async def as_served(self, chat: Chat) -> Chat:
        """The chat with its images fetched, and under the operator's settings."""
        settings = self.settings
        chat = self._salted(chat)
        if self._looks_for_images:
            chat = await with_images(chat, settings.allowed_media_domains)
        if settings.template_kwargs:
            chat = replace(chat, template_kwargs=_variables(chat, settings.template_kwargs))
        if settings.trust_control_tokens:
            chat = replace(chat, trust_control_tokens=True)
        return chat

    async def _next_turn(
        self, episode: Episode, request: GenerationRequest, limits: PromptLimits
    ) -> NextTurn:
        assert isinstance(request.input, Chat)
        chat = await self.as_served(request.input)
        return await next_turn(episode, self.pool, chat, limits, self._size_with_template(chat))

    def _salted(self, source: _Source) -> _Source:
        if self._key_salt is None:
            return source
        return replace(source, cache_salt=self.salt_for(source.cache_salt))

    def _limit_context(self, engines: int | None) -> None:
        if engines and self.encoder.answer_ids and self.settings.engine_kind in REMOTE_ENGINES:
            engines -= 1  # It scores a pair by sampling the answer, which takes a place.
        limits = [engines, self._own_context, self.encoder.max_length]
        context = min(filter(None, limits), default=None)
        for view in self._views:
            view.facts = replace(view.facts, context=context)

    def _limits(self, request: GenerationRequest) -> PromptLimits:
        fit = request.fit
        context = self.facts.context
        reserved = 1 if request.max_tokens is None else request.max_tokens
        if not fit.reserves_max_tokens:
            if fit.overflow == "error":
                reserved = 1
            elif context and reserved >= context:
                # No prompt leaves that much room, so the prompt and the reply get half each.
                reserved = context // 2
        return PromptLimits(fit, context, reserved)

    async def _encode(self, texts: Texts, limits: PromptLimits) -> list[Rendered]:
        count = len(texts.prompts)
        check_prompt_count(count, texts.param)
        if self.tokenizer is None:
            return [
                Rendered(prompts.take_ids(ids, limits, self._id_limit, texts.param))
                for ids in texts.prompts
            ]
        size = texts.size + 256 * count
        return await run(self.pool, prompts.encode_texts, texts, limits, chars=size)

    def _size_with_template(self, source: Chat | Texts) -> int:
        """A request's own template could take any time, if the operator allows it at all."""
        if isinstance(source, Texts) or source.chat_template is None:
            return source.size
        is_the_models = source.chat_template in self.info.chat_templates
        if not (is_the_models or self.settings.trust_request_chat_template):
            raise InvalidInput(
                "A template in a request is refused unless the server runs with "
                "--trust-request-chat-template. Leave chat_template out.",
                param="chat_template",
            )
        return HEAVY


def _variables(chat: Chat, defaults: Mapping[str, object]) -> dict[str, object]:
    """The operator's template variables, under all that the request sets itself."""
    variables = dict(defaults)
    if chat.reasoning_effort is not None:
        # The renderer derives these two from the effort, where they are not given.
        variables.pop("reasoning_effort", None)
        variables.pop("enable_thinking", None)
    return variables | dict(chat.template_kwargs or {})


def _check_room(plan: Plan) -> None:
    least = plan.request.stops.min_tokens
    for rendered in plan.prompts:
        if not count_ids(rendered.prompt):
            raise InvalidInput("The prompt is empty, so no reply can follow it.", param="prompt")
        if least and (most := plan.max_tokens(rendered.prompt)) is not None and least > most:
            raise InvalidInput(
                f"min_tokens is {least}, but the reply may have only {most}. Lower it.",
                param="min_tokens",
            )


def _bad_words(renderer: Renderer, words: list[str]) -> BadWords:
    return BadWords(renderer.tokenizer, words)
