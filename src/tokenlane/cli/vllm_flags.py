"""The flags of vLLM's front end that are no flags of ours. All its other flags are an engine's."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple


class VllmFlag(NamedTuple):
    """One such flag. A switch has the value "true" or "false"."""

    takes_value: bool
    # The values that ask for what we do anyway, or None if all do.
    passing: tuple[str, ...] | None = None
    # Why the others are refused.
    reason: str = ""

    def passes(self, value: str) -> bool:
        return self.passing is None or value in self.passing


def _refused_switch(reason: str) -> VllmFlag:
    return VllmFlag(False, ("false",), reason)


def _refused_value(reason: str, *defaults: str) -> VllmFlag:
    return VllmFlag(True, ("", *defaults), reason)


_ALWAYS_ON = VllmFlag(False, ("true",), "This is always on.")
_ANY_SWITCH = VllmFlag(False)
_ANY_VALUE = VllmFlag(True)
_NO_PLUGIN = _refused_value("Formats come from the template, or from --reply-format.")
_FIXED_HEAD = _refused_value("A request's head may have 64 KiB, in any number of headers.")
_NO_GRPC = "tokenlane serves only HTTP."
_SEE_METRICS = "Read /metrics, or pass --log-requests."
_ONE_SOURCE = _refused_value(
    "All files come from MODEL and --revision. Give those the tokenizer's, and name the model with "
    "--served-model-name."
)
_PROCESSOR_AS_IN_FILES = "Images are laid out as the model's files say, in the engine too."

# docs/server.md says why nothing is lost with those that pass.
VLLM_FLAGS = {
    "--enable-auto-tool-choice": _ALWAYS_ON,
    "--enable-prompt-tokens-details": _ALWAYS_ON,
    "--enable-request-id-headers": _ALWAYS_ON,
    "--enable-scale-out": _ALWAYS_ON,
    "--enable-tokenizer-info-endpoint": _ALWAYS_ON,
    "--chat-template-content-format": _ANY_VALUE,
    "--cohere-format": _ANY_VALUE,
    "--cohere-is-reasoning-model": _ANY_SWITCH,
    "--disable-access-log-for-endpoints": _ANY_VALUE,
    "--disable-log-stats": _ANY_SWITCH,
    "--disable-uvicorn-access-log": _ANY_SWITCH,
    "--enable-log-deltas": _ANY_SWITCH,
    "--enable-offline-docs": _ANY_SWITCH,
    "--endpoint-plugin-stop-timeout": _ANY_VALUE,
    "--log-error-stack": _ANY_SWITCH,
    "--max-log-len": _ANY_VALUE,
    "--tokenizer-mode": _ANY_VALUE,
    "--trust-remote-code": _ANY_SWITCH,
    "--allowed-local-media-path": _refused_value("No request may read files. Send data URLs."),
    "--anthropic-disabled-thinking-effort": _refused_value(
        "The template shows the least effort that the model has.", "auto"
    ),
    "--enable-log-outputs": _refused_switch("No text of a prompt or a reply is ever logged."),
    "--enable-per-request-metrics": _refused_switch(_SEE_METRICS),
    "--enable-prompt-token-ids": _refused_switch("Send ids as the prompt of /v1/completions."),
    "--enable-server-load-tracking": _refused_switch(_SEE_METRICS),
    "--enable-ssl-refresh": _refused_switch("Restart the server when its certificate changes."),
    "--exclude-tools-when-tool-choice-none": _refused_switch(
        "Tools stay in the prompt, so that the engine's cache still hits."
    ),
    "--fingerprint-mode": _refused_value("Answers have no system_fingerprint.", "none"),
    "--fingerprint-value": _refused_value("Answers have no system_fingerprint."),
    "--grpc": _refused_switch(_NO_GRPC),
    "--grpc-port": _refused_value(_NO_GRPC),
    "--h11-max-header-count": _FIXED_HEAD,
    "--h11-max-incomplete-event-size": _FIXED_HEAD,
    "--hf-token": _refused_value("Put the token in the variable HF_TOKEN."),
    "--logging-config": _refused_value("The log goes to standard error, by --log-level."),
    "--max-tokenize-tokens": _refused_value("Bound requests by --max-body-bytes."),
    "--middleware": _refused_value("Do that work in a proxy before the server."),
    "--mm-processor-kwargs": _refused_value(_PROCESSOR_AS_IN_FILES, "{}"),
    "--reasoning-effort-map": _refused_value("An effort becomes one that the template has.", "{}"),
    "--reasoning-parser-plugin": _NO_PLUGIN,
    "--response-role": _refused_value("A reply's role is assistant.", "assistant"),
    "--return-tokens-as-token-ids": _refused_switch("Set return_token_ids in a request."),
    "--tokenizer": _ONE_SOURCE,
    "--tokenizer-revision": _ONE_SOURCE,
    "--tool-parser-plugin": _NO_PLUGIN,
    "--tool-server": _refused_value("Clients run all tools."),
    "--tool-strict-level": _refused_value('Set "strict": true on a tool.', "auto", "None"),
    "--trust-request-mm-kwargs": _refused_switch(_PROCESSOR_AS_IN_FILES),
    "--uds": _refused_value("Listen on loopback, by --host and --port."),
}


def where_they_belong(unknown: Sequence[str], ours: Sequence[str]) -> str:
    """Engines have hundreds of flags, and more in each release. So no list of them is kept."""
    message = (
        f"These are not flags of tokenlane: {', '.join(unknown)}. A flag for the weights, the "
        "devices, batching or the KV cache belongs to the engine. Pass it to `vllm serve` or your "
        "other engine, and point tokenlane at that with --engine and --engine-url."
    )
    for name in unknown:
        for close in get_close_matches(name, ours, n=1, cutoff=0.83):
            message += f" Or is {name} meant to be {close}?"
    return message
