"""`serve`."""

import sys
from typing import Annotated

from typer import Option

from tokenlane.chat.renderer import DEFAULT_CACHE_BYTES, Renderer, dialect_of
from tokenlane.cli.options import ChatTemplate, Model, Revision, template_source
from tokenlane.errors import InvalidInput
from tokenlane.pool.pool import DEFAULT_MAX_QUEUE, TokenizerPool
from tokenlane.service.service import Service
from tokenlane.service.settings import DEFAULT_REQUEST_SECONDS, EngineSettings, Settings
from tokenlane.tokenizer.tokenizer import Tokenizer


def serve(
    model: Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's name in the API. Repeat it for aliases.")
    ] = None,
    max_model_len: Annotated[
        int | None, Option(min=2, help="The context length, in place of the model's own.")
    ] = None,
    chat_template: ChatTemplate = None,
    reply_format: Annotated[
        str | None, Option(help="The format of reasoning and tool calls, if it is not detected.")
    ] = None,
    api_key: Annotated[
        str | None, Option(envvar="TOKENLANE_API_KEY", help="Require this bearer token.")
    ] = None,
    revision: Revision = None,
    trust_control_tokens: Annotated[
        bool, Option("--trust-control-tokens", help="Let messages spell control tokens.")
    ] = False,
    trust_request_chat_template: Annotated[
        bool, Option("--trust-request-chat-template", help="Run templates that requests bring.")
    ] = False,
    allowed_media_domains: Annotated[
        list[str] | None, Option(help="A host to fetch images from. Repeat it for more.")
    ] = None,
    segment_cache_mib: Annotated[
        int, Option(min=0, help="The size of the segment cache; 0 turns it off.")
    ] = DEFAULT_CACHE_BYTES >> 20,
    max_body_bytes: Annotated[int, Option(min=1, help="Larger requests get a 413.")] = 32 * 2**20,
    max_queue: Annotated[
        int, Option(min=1, help="With this many requests waiting, the next gets a 503.")
    ] = DEFAULT_MAX_QUEUE,
    engine: Annotated[
        str | None, Option(help="What generates: local, vllm, llama.cpp, or your module:Class.")
    ] = None,
    engine_url: Annotated[str | None, Option(help="The address of vLLM or llama-server.")] = None,
    engine_api_key: Annotated[
        str | None, Option(envvar="TOKENLANE_ENGINE_API_KEY", help="The engine's bearer token.")
    ] = None,
    request_timeout: Annotated[
        float, Option(min=0.001, help="The seconds after which a completion is cancelled.")
    ] = DEFAULT_REQUEST_SECONDS,
    skip_tokenizer_init: Annotated[
        bool, Option("--skip-tokenizer-init", help="Load no tokenizer: take and give only ids.")
    ] = False,
) -> None:
    """Serve a model's tokenizer and chat template over HTTP."""
    from tokenlane.server import run

    if engine is None and (engine_url or skip_tokenizer_init):
        flag = "--engine-url" if engine_url else "--skip-tokenizer-init"
        raise InvalidInput(f"{flag} needs --engine: local, vllm or llama.cpp.")
    renderer = pool = None
    if not skip_tokenizer_init:
        renderer = Renderer(
            Tokenizer.load(model, revision=revision),
            chat_template=template_source(chat_template),
            reply_format=reply_format,
            cache_bytes=segment_cache_mib << 20,
        )
        if chat_template is not None:
            dialect_of(renderer, None, has_tools=False)  # A bad template ends start-up.
        pool = TokenizerPool(renderer, max_queue=max_queue)
    backend = renderer.tokenizer.backend if renderer else "no tokenizer"
    settings = Settings(
        model_names=tuple(served_model_name or [model]),
        source=model,
        revision=revision,
        engine=EngineSettings(kind=engine, url=engine_url, api_key=engine_api_key)
        if engine
        else None,
        request_seconds=request_timeout,
        max_model_len=max_model_len,
        trust_control_tokens=trust_control_tokens,
        trust_request_chat_template=trust_request_chat_template,
        allowed_media_domains=tuple(host.lower() for host in allowed_media_domains or ()),
    )
    run.serve(
        Service(renderer, pool, settings),
        run.HttpSettings(host=host, port=port, api_key=api_key, max_body_bytes=max_body_bytes),
        lambda url: print(
            f"Serving {settings.model_names[0]} on {url} ({backend})", file=sys.stderr
        ),
    )
