"""Every kind of block, item and tool in the installed `anthropic` and `openai` packages."""

from pkgutil import resolve_name

from tests.api.vendor_types import fields_of

_REQUESTS = {
    "chat": "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming",
    "responses": "openai.types.responses.response_create_params:ResponseCreateParamsStreaming",
    "messages": "anthropic.types.beta.message_create_params:MessageCreateParamsStreaming",
}
# These ask for what is refused, or for a tool to be hidden, and other tests cover them.
_LEFT_UNSET = {"allowed_callers", "defer_loading", "citations", "transformations", "strict"}
_LEFT_UNSET |= {"cache_control", "caller", "is_error", "format", "environment", "experimental"}


def kinds_at(protocol, *path):
    """The classes that can stand at a path of fields in a request."""
    kinds = [resolve_name(_REQUESTS[protocol])]
    for name in path:
        fields = [field for kind in kinds for field in fields_of(kind) if field.name == name]
        kinds = list(dict.fromkeys(inner for field in fields for inner, _ in field.classes()))
    return kinds


def filled(kind, outer=()):
    """An object of a class with all its fields. A text is "the" and the name of its field."""
    given = {}
    for field in fields_of(kind):
        classes = [each for each in field.classes() if each[0] not in (*outer, kind)]
        if field.name in _LEFT_UNSET and not field.is_required:
            continue
        if field.name == "file_data":
            given[field.name] = "data:text/plain,the file_data"
        elif classes:
            inner, is_listed = min(classes, key=lambda each: "Error" in each[0].__name__)
            value = filled(inner, (*outer, kind))
            given[field.name] = [value] if is_listed else value
        elif samples := field.samples():
            given[field.name] = _named(samples[0], field)
    return given


def _named(sample, field):
    if field.name == "status" and "completed" in field.samples():
        return "completed"
    if sample == "owl" or (field.name in ("url", "file_url") and isinstance(sample, str)):
        return f"the {field.name}"
    return [f"the {field.name}"] if sample == ["owl"] else sample
