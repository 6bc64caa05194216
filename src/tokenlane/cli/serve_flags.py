"""The flags of `serve`, in the panels of its help."""

import os
from functools import partial
from typing import Annotated, Any, Literal

from typer import Option
from typer.core import TyperCommand


class CommandWithVariables(TyperCommand):
    """Each flag is also read from a variable: --max-model-len from TOKENLANE_MAX_MODEL_LEN."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        for param in self.params:
            name = "TOKENLANE_" + param.opts[0].removeprefix("--").replace("-", "_").upper()
            # For a service named tokenlane, Kubernetes sets TOKENLANE_PORT to such an address.
            is_from_kubernetes = os.environ.get(name, "").startswith("tcp://")
            # A list's variable is split at spaces, which a key may hold. So `serve` reads that one.
            if not is_from_kubernetes and param.name != "api_key":
                param.envvar = name


_model = partial(Option, rich_help_panel="Model")
_http = partial(Option, rich_help_panel="HTTP")
_trust = partial(Option, rich_help_panel="Trust")
_engine = partial(Option, rich_help_panel="Engine")

ServedModelName = Annotated[
    list[str] | None, _model(help="The model's name in the API. Repeat it for aliases.")
]
MaxModelLen = Annotated[
    int | None, _model(min=2, help="The context length, in place of the model's own.")
]
ReplyFormat = Annotated[
    str | None, _model(help="The format of reasoning and tool calls, if it is not detected.")
]
DefaultChatTemplateKwargs = Annotated[
    str | None, _model(help="Template variables for every chat, as a JSON object.")
]
OverrideGenerationConfig = Annotated[
    str | None, _model(help="Sampling defaults in place of the model's own, as a JSON object.")
]
MmHasherAlgorithm = Annotated[
    Literal["blake3", "sha256", "sha512"] | None,
    _model(help="Render gives vLLM's hashes of images, made this way. vLLM's default is blake3."),
]
MmHasherModel = Annotated[
    str | None, _model(help="The model as vLLM was given it, if that is not as it is given here.")
]
SegmentCacheMib = Annotated[
    int, _model(min=0, help="The size of the segment cache; 0 turns it off.")
]

Host = Annotated[str, _http(help="The address to listen on.")]
Port = Annotated[int, _http(min=0, max=65535, help="0 picks a free one.")]
ApiServerCount = Annotated[int, _http(min=1, help="Server processes that share the port.")]
MaxBodyBytes = Annotated[int, _http(min=1, help="Larger requests get a 413.")]
KeepAliveTimeout = Annotated[
    int, _http(min=1, help="The seconds that an idle connection stays open. Outlast your clients.")
]
RootPath = Annotated[str, _http(help="The path under which a proxy offers the server.")]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error", "critical"],
    _http(case_sensitive=False, help="The least that is logged."),
]
LogRequests = Annotated[
    bool, _http("--log-requests", help="Log a line of JSON for each request, with no user text.")
]
ShutdownTimeout = Annotated[
    float, _http(min=0, help="The seconds that replies may go on after SIGTERM or SIGINT.")
]

ApiKey = Annotated[
    list[str] | None,
    _trust(help="Require this key, or else TOKENLANE_API_KEY. Repeat it to allow several."),
]
AllowedOrigins = Annotated[
    list[str] | None,
    _trust(help="An origin whose pages may call the server, or * for any. Repeat it for more."),
]
TrustControlTokens = Annotated[
    bool, _trust("--trust-control-tokens", help="Let messages spell control tokens.")
]
TrustRequestChatTemplate = Annotated[
    bool, _trust("--trust-request-chat-template", help="Run templates that requests bring.")
]
AllowedMediaDomains = Annotated[
    list[str] | None, _trust(help="A host to fetch images from. Repeat it for more.")
]

Engine = Annotated[
    str | None,
    _engine(help="What generates: local, vllm, sglang, llama.cpp, or your module:Class."),
]
EngineUrl = Annotated[str | None, _engine(help="The address of a remote engine.")]
EngineApiKey = Annotated[str | None, _engine(help="The engine's bearer token.")]
WaitForEngine = Annotated[
    bool, _engine("--wait-for-engine", help="Serve while the engine is not there. See /ready.")
]
RequestTimeout = Annotated[
    float, _engine(min=0.001, help="The seconds after which a completion is cancelled.")
]
SkipTokenizerInit = Annotated[
    bool, _engine("--skip-tokenizer-init", help="Load no tokenizer: take and give only ids.")
]
