"""`serve`. Its flags are the fields of `Settings`, `HttpSettings` and `ServePoolFlags`."""

import os
import sys
from typing import Any

from typer.core import TyperCommand, TyperOption

from tokenlane.cli.flags import ModelArgument
from tokenlane.cli.serve_line import read_line
from tokenlane.generation.pool_flags import ServePoolFlags
from tokenlane.generation.settings import Settings
from tokenlane.server.settings import HttpSettings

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
    from tokenlane.server import supervisor
    from tokenlane.server.parts import load_parts

    parts = load_parts(model, http, settings, pool_flags)
    renderer = parts.renderer
    engine = settings.engine_kind

    def announce(url: str) -> None:
        backend = renderer.tokenizer.backend if renderer else "no tokenizer"
        print(f"Serving {parts.settings.model_names[0]} on {url} ({backend})", file=sys.stderr)
        if engine is None:
            print(_NO_ENGINE, file=sys.stderr)

    if engine == "local":
        print(f"Loading the weights of {model}. A first start downloads them.", file=sys.stderr)
    supervisor.serve(parts, announce)
