"""OpenAI's list of models, as vLLM and SGLang give it."""

from msgspec import Struct


class ModelCard(Struct):
    id: str = ""
    max_model_len: int | None = None
    # A LoRA adapter has the model that it adapts here.
    parent: str | None = None


class ModelList(Struct):
    data: list[ModelCard]

    @property
    def context(self) -> int | None:
        return self.data[0].max_model_len if self.data else None

    @property
    def adapters(self) -> list[str]:
        return [card.id for card in self.data if card.parent]
