import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.peers.isolated import with_weights
from tests.support import HUB, folder, tricky_text
from tokenlane import InvalidInput

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module", params=["smollm2", "xlm-roberta", "phi-3"])
def wrapper(request):
    from mlx_lm.tokenizer_utils import TokenizerWrapper
    from transformers import AutoTokenizer

    from tokenlane.integrations.mlx_lm import StreamingDetokenizer

    host = AutoTokenizer.from_pretrained(folder(request.param))
    return TokenizerWrapper(host, detokenizer_class=StreamingDetokenizer)


@given(data=st.data())
def test_interleaved_requests_each_get_their_own_text(wrapper, data):
    texts = data.draw(st.lists(tricky_text(wrapper.eos_token), min_size=2, max_size=3))
    replies = [wrapper.encode(text, add_special_tokens=False) for text in texts]
    streams, segments = [wrapper.detokenizer for _ in replies], [[] for _ in replies]
    for step in range(max(map(len, replies))):
        for ids, stream, read in zip(replies, streams, segments, strict=True):
            if step < len(ids):
                stream.add_token(ids[step])
                read.append(stream.last_segment)
    for ids, stream, read in zip(replies, streams, segments, strict=True):
        stream.finalize()
        assert "".join([*read, stream.last_segment]) == stream.text == wrapper.decode(ids)
        assert (stream.tokens, stream.offset, stream.last_segment) == (ids, len(stream.text), "")


def test_text_goes_on_after_finalize_and_starts_anew_after_reset(wrapper):
    ids, stream = wrapper.encode("red fox", add_special_tokens=False), wrapper.detokenizer
    for token in ids:
        stream.add_token(token)
        stream.finalize()
    assert stream.text == "red fox"
    stream.reset()
    assert (stream.text, stream.tokens, stream.offset) == ("", [], 0)


def test_stream_generate_with_a_real_model():
    import mlx_lm

    from tokenlane.integrations.mlx_lm import StreamingDetokenizer, wrap

    model, stock = mlx_lm.load(with_weights(HUB["smollm2"]))
    ours = wrap(stock)
    assert isinstance(ours.detokenizer, StreamingDetokenizer)
    assert not isinstance(stock.detokenizer, StreamingDetokenizer)
    steps = list(mlx_lm.stream_generate(model, ours, "🦉🦉🦉🦉", max_tokens=6))
    assert "".join(step.text for step in steps) == stock.decode([step.token for step in steps])
    assert "🦉" in [step.text for step in steps]
    with pytest.raises(InvalidInput, match=r"mlx_lm\.load"):
        wrap(stock._tokenizer)
