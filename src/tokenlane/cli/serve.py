"""`serve`. Its flags are the fields of `Settings`, `HttpSettings` and `ServePoolFlags`."""

import os
import sys
from dataclasses import replace
from functools import partial
from typing import Any

from typer.core import TyperCommand, TyperOption

from tokenlane.chat.renderer import Renderer, chat_format_of
from tokenlane.cli.flags import ModelArgument, ServePoolFlags
from tokenlane.cli.serve_line import read_line
from tokenlane.cli.terminal import template_source
from tokenlane.errors import InvalidInput
from tokenlane.generation.parser_names import format_for_parsers
from tokenlane.generation.settings import Settings
from tokenlane.pool.pool import TokenizerPool
from tokenlane.server.settings import HttpSettings
from tokenlane.tokenizer.tokenizer import Tokenizer

_NO_ENGINE = (
    "With no --engine it tokenizes and renders. To get replies too, add --engine local, or "
    "--engine vllm --engine-url URL."
)


class ServeCommand(TyperCommand):
    """It takes a line as `vllm serve` does.

    Each flag is also read from a variable: --max-model-len from TOKENLANE_MAX_MODEL_LEN.
    """

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        for param in self.params:
            name = "TOKENLANE_" + param.opts[0].removeprefix("--").replace("-", "_").upper()
            # For a service named tokenlane, Kubernetes sets TOKENLANE_PORT to such an address.
            is_from_kubernetes = os.environ.get(name, "").startswith("tcp://")
            # Typer would split a key at its spaces, so `HttpSettings` reads that variable.
            if not is_from_kubernetes and name != "TOKENLANE_API_KEY":
                param.envvar = name

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--help" in args or "-h" in args:
            return super().parse_args(ctx, ["--help"])
        options = [param for param in self.params if isinstance(param, TyperOption)]
        line = read_line(args, options)
        for option in line.turned_off:
            option.envvar = None
        return super().parse_args(ctx, line.arguments)


def serve(
    model: ModelArgument,
    http: HttpSettings = HttpSettings(),
    settings: Settings = Settings(),
    pool_flags: ServePoolFlags = ServePoolFlags(),
) -> None:
    """Serve a model's tokenizer and chat template over HTTP.

    Flags may be spelled as for `vllm serve`, and may come from a YAML file: --config FILE.
    """
    from tokenlane.engines.table import NAMES
    from tokenlane.server import supervisor

    engine = settings.engine_kind
    if engine is None and (settings.engine_url or settings.skip_tokenizer_init):
        flag = "--engine-url" if settings.engine_url else "--skip-tokenizer-init"
        raise InvalidInput(f"{flag} needs --engine. There are: {NAMES}.")
    settings = replace(settings, source=model, model_names=settings.model_names or (model,))
    pool_keywords = pool_flags.keywords()
    renderer = pool = None
    if not settings.skip_tokenizer_init:
        renderer = _renderer(model, settings)
        pool = TokenizerPool(renderer, **pool_keywords)

    def announce(url: str) -> None:
        backend = renderer.tokenizer.backend if renderer else "no tokenizer"
        print(f"Serving {settings.model_names[0]} on {url} ({backend})", file=sys.stderr)
        if engine is None:
            print(_NO_ENGINE, file=sys.stderr)

    if engine == "local":
        print(f"Loading the weights of {model}. A first start downloads them.", file=sys.stderr)
    supervisor.serve(supervisor.ServerParts(renderer, pool, settings, http), announce)


def _renderer(model: str, settings: Settings) -> Renderer:
    make = partial(
        Renderer,
        Tokenizer.load(model, revision=settings.revision),
        chat_template=template_source(settings.chat_template),
        cache_bytes=settings.segment_cache_mib << 20,
    )
    renderer = make(reply_format=settings.reply_format)
    if named := format_for_parsers(renderer, settings):
        renderer = make(reply_format=named)
    if settings.chat_template is not None:
        chat_format_of(renderer, None, has_tools=False)  # A bad template ends start-up.
    return renderer
