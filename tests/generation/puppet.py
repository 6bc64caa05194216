"""An engine that writes the text which a request hides in its `cache_salt`."""

from tokenlane import InvalidInput, Step


class Puppet:
    """It ignores its grammar, as an engine that drops one does."""

    async def start(self, tokenizer):
        self.tokenizer = tokenizer

    async def generate(self, prompt, sampling):
        yield Step(self.ids(sampling), finish_reason="stop")

    async def close(self):
        pass

    def ids(self, sampling):
        return self.tokenizer.encode(f"{sampling.cache_salt}<|im_end|>")


class Obedient(Puppet):
    """It refuses a text that its grammar forbids."""

    async def generate(self, prompt, sampling):
        ids = self.ids(sampling)
        if not all(map(sampling.grammar.accept, ids)):
            raise InvalidInput("The grammar forbids it.", param="forbidden")
        yield Step(ids, finish_reason="stop")
