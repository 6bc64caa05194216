"""`serve`."""

import os
import sys

from tokenlane.chat.renderer import Renderer, chat_format_of
from tokenlane.cli import pool_flags
from tokenlane.cli import serve_flags as flags
from tokenlane.cli.options import ChatTemplate, Model, Revision, template_source
from tokenlane.cli.serve_defaults import read_generation_config, read_template_kwargs
from tokenlane.errors import InvalidInput
from tokenlane.generation.settings import (
    DEFAULT_REQUEST_SECONDS,
    EngineSettings,
    MediaHashes,
    Settings,
)
from tokenlane.pool.pool import (
    DEFAULT_CALL_TIMEOUT,
    DEFAULT_MAX_QUEUE,
    DEFAULT_START_TIMEOUT,
    TokenizerPool,
)
from tokenlane.server.settings import (
    DEFAULT_KEEP_ALIVE_SECONDS,
    DEFAULT_MAX_BODY_BYTES,
    DEFAULT_SHUTDOWN_SECONDS,
    HttpSettings,
)
from tokenlane.tokenizer.tokenizer import Tokenizer

# This holds about 70 chats of 150,000 tokens.
DEFAULT_CACHE_MIB = 256
_NO_ENGINE = "With no --engine it tokenizes and renders. To get replies too, try `make chat`."


def serve(
    model: Model,
    *,
    revision: Revision = None,
    chat_template: ChatTemplate = None,
    served_model_name: flags.ServedModelName = None,
    max_model_len: flags.MaxModelLen = None,
    reply_format: flags.ReplyFormat = None,
    default_chat_template_kwargs: flags.DefaultChatTemplateKwargs = None,
    override_generation_config: flags.OverrideGenerationConfig = None,
    mm_hasher_algorithm: flags.MmHasherAlgorithm = None,
    mm_hasher_model: flags.MmHasherModel = None,
    segment_cache_mib: flags.SegmentCacheMib = DEFAULT_CACHE_MIB,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8000,
    api_server_count: flags.ApiServerCount = 1,
    max_body_bytes: flags.MaxBodyBytes = DEFAULT_MAX_BODY_BYTES,
    keep_alive_timeout: flags.KeepAliveTimeout = DEFAULT_KEEP_ALIVE_SECONDS,
    shutdown_timeout: flags.ShutdownTimeout = DEFAULT_SHUTDOWN_SECONDS,
    root_path: flags.RootPath = "",
    log_level: flags.LogLevel = "warning",
    log_requests: flags.LogRequests = False,
    api_key: flags.ApiKey = None,
    allowed_origins: flags.AllowedOrigins = None,
    trust_control_tokens: flags.TrustControlTokens = False,
    trust_request_chat_template: flags.TrustRequestChatTemplate = False,
    allowed_media_domains: flags.AllowedMediaDomains = None,
    engine: flags.Engine = None,
    engine_url: flags.EngineUrl = None,
    engine_api_key: flags.EngineApiKey = None,
    wait_for_engine: flags.WaitForEngine = False,
    request_timeout: flags.RequestTimeout = DEFAULT_REQUEST_SECONDS,
    skip_tokenizer_init: flags.SkipTokenizerInit = False,
    pool_type: pool_flags.PoolType = None,
    pool_size: pool_flags.PoolSize = None,
    extra_config: pool_flags.ExtraConfig = None,
    ray_address: pool_flags.RayAddress = None,
    start_timeout: pool_flags.StartTimeout = DEFAULT_START_TIMEOUT,
    call_timeout: pool_flags.CallTimeout = DEFAULT_CALL_TIMEOUT,
    max_queue: pool_flags.MaxQueue = DEFAULT_MAX_QUEUE,
) -> None:
    """Serve a model's tokenizer and chat template over HTTP."""
    from tokenlane.engines.table import NAMES
    from tokenlane.server import supervisor

    if engine is None and (engine_url or skip_tokenizer_init):
        flag = "--engine-url" if engine_url else "--skip-tokenizer-init"
        raise InvalidInput(f"{flag} needs --engine. There are: {NAMES}.")
    options = pool_flags.pool_options(pool_type, pool_size, extra_config, ray_address)
    options["max_queue"] = max_queue
    options["start_timeout"] = start_timeout
    options["call_timeout"] = call_timeout
    renderer = pool = None
    if not skip_tokenizer_init:
        renderer = Renderer(
            Tokenizer.load(model, revision=revision),
            chat_template=template_source(chat_template),
            reply_format=reply_format,
            cache_bytes=segment_cache_mib << 20,
        )
        if chat_template is not None:
            chat_format_of(renderer, None, has_tools=False)  # A bad template ends start-up.
        pool = TokenizerPool(renderer, **options)
    backend = renderer.tokenizer.backend if renderer else "no tokenizer"
    settings = Settings(
        model_names=tuple(served_model_name or [model]),
        source=model,
        revision=revision,
        engine=EngineSettings(kind=engine, url=engine_url, api_key=engine_api_key)
        if engine
        else None,
        waits_for_engine=wait_for_engine,
        request_seconds=request_timeout,
        template_kwargs=read_template_kwargs(default_chat_template_kwargs),
        generation_config=read_generation_config(override_generation_config),
        max_model_len=max_model_len,
        media_hashes=_media_hashes(mm_hasher_algorithm, mm_hasher_model, model),
        trust_control_tokens=trust_control_tokens,
        trust_request_chat_template=trust_request_chat_template,
        allowed_media_domains=tuple(host.lower() for host in allowed_media_domains or ()),
    )
    http = HttpSettings(
        host=host,
        port=port,
        api_keys=tuple(filter(None, api_key or [os.environ.get("TOKENLANE_API_KEY", "")])),
        root_path="/" + root_path.strip("/") if root_path.strip("/") else "",
        log_level=log_level,
        logs_requests=log_requests,
        shutdown_seconds=shutdown_timeout,
        allowed_origins=tuple(allowed_origins or ()),
        max_body_bytes=max_body_bytes,
        keep_alive_seconds=keep_alive_timeout,
    )

    def announce(url: str) -> None:
        print(f"Serving {settings.model_names[0]} on {url} ({backend})", file=sys.stderr)
        if engine is None:
            print(_NO_ENGINE, file=sys.stderr)

    if engine == "local":
        print(f"Loading the weights of {model}. A first start downloads them.", file=sys.stderr)
    supervisor.serve(supervisor.Setup(renderer, pool, settings, http), api_server_count, announce)


def _media_hashes(algorithm: str | None, vllms_model: str | None, model: str) -> MediaHashes | None:
    if algorithm is None and vllms_model is None:
        return None
    return MediaHashes(algorithm=algorithm or "blake3", model=vllms_model or model)
