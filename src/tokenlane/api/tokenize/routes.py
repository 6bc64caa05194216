"""`/tokenize`. vLLM, llama.cpp and TEI all have this path, and a body's keys show whose it is."""

from tokenlane.api.route import Call, Route
from tokenlane.api.tokenize import llama_cpp, tei, vllm


class AnyTokenizeRequest(vllm.TokenizeRequest, kw_only=True):
    """Has `prompt` or `messages` (vLLM), `content` (llama.cpp) or `inputs` (TEI)."""

    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    inputs: str | list[str] | None = None
    prompt_name: str | None = None

    @property
    def is_for_vllm(self) -> bool:
        has_others = self.content is not None or self.inputs is not None
        return self.prompt is not None or self.messages is not None or not has_others

    def __post_init__(self) -> None:
        if self.is_for_vllm:
            super().__post_init__()


async def tokenize(call: Call, body: AnyTokenizeRequest) -> object:
    """The ids of a text, of a list of texts, or of a chat. The context limit is not applied."""
    if body.is_for_vllm:
        return await vllm.tokenize(call, body)
    call.model.check_model(body.model)
    if body.inputs is not None:
        return await tei.tokenize(
            call,
            body.inputs,
            add_special_tokens=body.add_special_tokens is not False,
            prompt_name=body.prompt_name,
        )
    return await llama_cpp.tokenize(
        call,
        body.content or "",
        add_special=body.add_special,
        parse_special=body.parse_special,
        with_pieces=body.with_pieces,
    )


_RESPONSE = vllm.TokenizeResponse | llama_cpp.LlamaCppTokens | list[list[tei.TeiToken]]
ROUTES = [Route("POST", "/tokenize", tokenize, AnyTokenizeRequest, _RESPONSE)]
