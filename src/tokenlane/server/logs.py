"""The log of requests, on standard error."""

import sys
from datetime import UTC, datetime

from tokenlane.api.json_parts import encode
from tokenlane.api.route import Call


def log_request(call: Call, path: str, status: int, seconds: float) -> None:
    """One line of JSON. It has nothing of a prompt or a reply but their lengths."""
    usage = call.usage
    line = {
        "time": datetime.now(UTC),
        "request_id": call.request_id,
        "traceparent": call.trace_headers().get("traceparent"),
        "path": path,
        "status": status,
        "failed_with": call.failed_with,
        "seconds": round(seconds, 6),
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
    }
    sys.stderr.write(encode(line).decode() + "\n")
