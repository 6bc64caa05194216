"""Each field of SGLang's request types is honoured, refused, or listed as having no effect."""

import pytest

from tests.api.test_vendor_fields import check_peers_type

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1200)]
TYPES = [
    ("openai.protocol:ChatCompletionRequest", "/v1/chat/completions"),
    ("openai.protocol:CompletionRequest", "/v1/completions"),
    ("openai.protocol:ResponsesRequest", "/v1/responses"),
    ("openai.protocol:EmbeddingRequest", "/v1/embeddings"),
    ("anthropic.protocol:AnthropicMessagesRequest", "/v1/messages"),
    ("anthropic.protocol:AnthropicCountTokensRequest", "/v1/messages"),
]


@pytest.mark.parametrize(("name", "path"), TYPES)
def test_each_field_is_accounted_for(accounted, smolvlm, name, path):
    check_peers_type(accounted, smolvlm, f"sglang.srt.entrypoints.{name}", path)
