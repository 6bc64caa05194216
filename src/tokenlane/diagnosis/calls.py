"""Whether the calls that a template writes can be read back."""

from dataclasses import replace

from tokenlane.chat.learning.choose import own_format
from tokenlane.chat.renderer import Renderer, source_of
from tokenlane.chat.templates.probe import probe
from tokenlane.chat.templates.template import Template
from tokenlane.diagnosis.findings import Finding
from tokenlane.diagnosis.headers import check_header
from tokenlane.model.info import ModelInfo
from tokenlane.tokenizer.tokenizer import core_of

_TOPIC = "calls"
_FIX = (
    "Have the template write each call's name and all of its arguments, as the model was taught "
    "to. JSON needs the tojson filter."
)


def check_calls(renderer: Renderer) -> Finding:
    info = core_of(renderer.tokenizer).info
    source = source_of(renderer, None, has_tools=True)
    template = Template(source)
    constants = {"bos_token": "", "eos_token": "", "documents": None, **info.named_tokens}
    traits = probe(template, constants)
    fault = _fault(info, source)
    if fault and check_header(renderer).level == "problem":
        # A wrong generation prompt hides where a call begins, and has a finding of its own.
        fault = _fault(info, "{% set add_generation_prompt = false %}" + source)
    if fault:
        return Finding("problem", _TOPIC, f"Calls do not read back. {fault}", _FIX)
    if traits.tool_calls:
        return Finding("ok", _TOPIC, "The calls that the template writes read back.")
    # A template that never looks at tool_calls expects a call inside the message's text.
    if traits.tools and "tool_calls" in template.keys:
        text = (
            "Calls do not read back. The template lists tools and looks at tool_calls, but fails "
            "on a call or leaves its arguments out."
        )
        return Finding("problem", _TOPIC, text, _FIX)
    return Finding("ok", _TOPIC, "The template writes none.")


def _fault(info: ModelInfo, source: str) -> str:
    return own_format(replace(info, chat_templates={"default": source}), has_tools=True).fault
