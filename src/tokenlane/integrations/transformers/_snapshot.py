"""A transformers backend as it was at one moment. Copies of a tokenizer share one."""

from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers
from transformers import TokenizersBackend

from tokenlane.errors import LoadError
from tokenlane.integrations.transformers._encoder import Encoder, Frame
from tokenlane.once import Once

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_SPARE_BACKENDS = 64
# A snapshot is kept on the backend that it describes, so the two are replaced together.
_KEPT_AS = "tokenlane_snapshot"


class Snapshot:
    def __init__(self, host: TokenizersBackend, earlier: "Snapshot | None" = None) -> None:
        frozen = shallow_copy(host, type(host))
        frozen._tokenizer = self._backend = backend = _copy(host._tokenizer)
        added = backend.get_added_tokens_decoder()
        self._next_id = max(backend.get_vocab_size(False), 1 + max(added, default=-1))
        self._fingerprint = self._fingerprint_of(host._tokenizer)
        self._spares: deque[Backend] = deque(maxlen=_SPARE_BACKENDS)
        self.frames = Once(lambda: {flag: Frame.of(backend, flag) for flag in (False, True)})

        # An encoder takes seconds to build, and most edits change nothing that it depends on. So
        # snapshots with the same tokens and stages share one.
        self._encoders: WeakValueDictionary[Hashable, Encoder]
        self._encoders = earlier._encoders if earlier else WeakValueDictionary()
        tokens = tuple((i, *sorted(added[i].__getstate__().items())) for i in sorted(added))
        stages = (_serialized(backend.normalizer), _serialized(backend.pre_tokenizer))
        self.encoder = self._encoders.setdefault(
            (tokens, stages, _model_outline(backend)), Encoder(frozen)
        )

    def describes(self, backend: Backend) -> bool:
        return self._fingerprint_of(backend) == self._fingerprint

    def new_backend(self) -> Backend:
        """A backend for one tokenizer to own, and to change as it likes."""
        backend = _copy(self._backend)
        setattr(backend, _KEPT_AS, self)
        return backend

    def scratch_backend(self) -> Backend:
        """A backend for one call, which may set its options and replace its stages."""
        return _assemble(self._backend, stages=self._backend)

    def run(self, host: TokenizersBackend, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of a shallow copy, on a backend that no other call is using."""
        try:
            backend = self._spares.pop()
        except IndexError:
            backend = self.scratch_backend()
        vars(host)["_tokenizer"] = backend
        try:
            return getattr(host, method)(*args, **kwargs)
        finally:
            self._spares.append(backend)

    def _fingerprint_of(self, backend: Backend) -> tuple[object, ...]:
        """Cheap enough to take in every call, since anyone may set a stage of a backend."""
        return (
            _outline(backend.normalizer),
            _serialized(backend.pre_tokenizer),
            _serialized(backend.post_processor),
            _serialized(backend.decoder),
            backend.id_to_token(self._next_id),
            _model_outline(backend),
        )


def snapshot_of(host: TokenizersBackend, *, edited: bool = False) -> Snapshot:
    backend = host._tokenizer
    snapshot: Snapshot | None = getattr(backend, _KEPT_AS, None)
    if edited or snapshot is None or not snapshot.describes(backend):
        snapshot = Snapshot(host, snapshot)
        setattr(backend, _KEPT_AS, snapshot)
    return snapshot


def shallow_copy(tokenizer: Any, kind: type) -> Any:
    """An object with a tokenizer's attributes as they are now."""
    other: Any = object.__new__(kind)
    attributes = vars(other)
    attributes.update(vars(tokenizer))
    attributes["_special_tokens_map"] = attributes["_special_tokens_map"].copy()
    return other


def _copy(backend: Backend) -> Backend:
    # Stages can be changed in place, and some can be copied only as part of a tokenizer.
    carrier = _with_stages(models.BPE(), backend)
    with suppress(Exception):  # tokenizers cannot serialize a stage written in Python.
        carrier = Backend.from_str(carrier.to_str())
    return _assemble(backend, stages=carrier)


def _assemble(backend: Backend, stages: Backend) -> Backend:
    """It shares a backend's vocabulary, so it costs little. It has no truncation or padding."""
    added = backend.get_added_tokens_decoder()
    tokens = [added[token_id] for token_id in sorted(added)]
    # Where a vocabulary skips ids, the ids of added tokens depend on whether they were added
    # together or one by one. Both ways are tried.
    for batches in ([tokens], ([token] for token in tokens)):
        twin = _with_stages(backend.model, stages)
        twin.encode_special_tokens = backend.encode_special_tokens
        for batch in batches:
            twin.add_tokens(batch)
        if all(twin.token_to_id(token.content) == i for i, token in added.items()):
            return twin
    raise LoadError(
        "This tokenizer's vocabulary skips ids, and a copy would number its added tokens "
        "differently. Wrap it before you add tokens, and add them one at a time."
    )


def _with_stages(model: models.Model, source: Backend) -> Backend:
    backend = Backend(model)
    for name in _STAGES:
        if (stage := getattr(source, name)) is not None:
            setattr(backend, name, stage)
    return backend


def _serialized(stage: Any) -> bytes | None:
    """Empty for a stage that is written in Python."""
    try:
        return None if stage is None else stage.__getstate__()
    except Exception:  # tokenizers has no narrower class for this.
        return b""


def _model_outline(backend: Backend) -> Hashable:
    return backend.get_vocab_size(False), getattr(backend.model, "dropout", None)


def _outline(normalizer: normalizers.Normalizer | None) -> object:
    """SentencePiece's character map takes longer to serialize than a sentence to encode."""
    if isinstance(normalizer, normalizers.Sequence):
        return [_outline(normalizer[index]) for index in range(len(normalizer))]
    return "map" if isinstance(normalizer, normalizers.Precompiled) else _serialized(normalizer)
