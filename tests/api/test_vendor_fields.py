"""Each field of OpenAI's and Anthropic's request types is honoured, refused, or listed."""

from pkgutil import resolve_name

import pytest

from tests.api.accounting import Accountant
from tests.api.vendor_types import paths_of

OPENAI = "openai.types."
CREATE = "create_params:CompletionCreateParamsStreaming"
MESSAGE = "message_create_params:MessageCreateParamsStreaming"
COUNT = "message_count_tokens_params:MessageCountTokensParams"
TYPES = [
    (f"{OPENAI}chat.completion_{CREATE}", "/v1/chat/completions", None),
    (f"{OPENAI}completion_{CREATE}", "/v1/completions", None),
    (f"{OPENAI}embedding_create_params:EmbeddingCreateParams", "/v1/embeddings", None),
    (
        f"{OPENAI}responses.response_create_params:ResponseCreateParamsStreaming",
        "/v1/responses",
        None,
    ),
    (
        f"{OPENAI}responses.input_token_count_params:InputTokenCountParams",
        "/v1/responses",
        "/v1/responses/input_tokens",
    ),
    (f"anthropic.types.{MESSAGE}", "/v1/messages", None),
    (f"anthropic.types.beta.{MESSAGE}", "/v1/messages", None),
    (f"anthropic.types.{COUNT}", "/v1/messages", "/v1/messages/count_tokens"),
    (f"anthropic.types.beta.{COUNT}", "/v1/messages", "/v1/messages/count_tokens"),
]


def check_peers_type(front, seeing, name, path):
    """For the tests on peers. What their inner objects share with the vendors' is judged below."""
    known = set().union(*(paths_of(resolve_name(own)) for own, at, _ in TYPES if at == path))
    # vLLM has one class for all blocks, so each place seems to have the fields of every kind.
    known.add("messages.content.tool_name")
    known |= {each.replace("messages.content.", "system.") for each in known}
    Accountant(front, seeing, path, known=known).check(resolve_name(name))


# A request to count has the fields of one to generate, so its sweep adds little.
CASES = [pytest.param(*case, marks=pytest.mark.extended if case[2] else ()) for case in TYPES]


@pytest.mark.extended
@pytest.mark.parametrize(("name", "path", "counting_path"), CASES)
def test_each_field_is_accounted_for(accounted, smolvlm, name, path, counting_path):
    Accountant(accounted, smolvlm, path, counting_path).check(resolve_name(name))
