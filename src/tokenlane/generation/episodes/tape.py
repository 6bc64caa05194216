"""One reply, taken down as the engine gives it."""

import math
from array import array
from collections.abc import Callable

from tokenlane.engines.engine import Step, WeightVersion
from tokenlane.reply.events import Event


class Tape:
    __slots__ = (
        "_on_end",
        "events",
        "ids",
        "logprobs",
        "routed_experts",
        "supplied",
        "weight_versions",
    )

    def __init__(self, on_end: Callable[["Tape"], None]) -> None:
        self._on_end = on_end
        self.ids: list[int] = []
        # It is NaN for an id that the engine did not score.
        self.logprobs = array("d")
        # The places of the ids that the engine did not sample.
        self.supplied: list[int] = []
        self.events: list[Event] = []
        self.routed_experts: str | None = None
        self.weight_versions: list[WeightVersion] = []

    def add(self, step: Step, ids: list[int], events: list[Event]) -> None:
        """`ids` are those of the step that belong to the reply."""
        if step.supplied:
            start = len(self.ids)
            self.supplied += range(start, start + min(step.supplied, len(ids)))
        self.ids += ids
        self.events += events
        for scores in step.logprobs:
            self.logprobs.append(scores[0][1] if scores else math.nan)
        if len(self.logprobs) != len(self.ids):
            del self.logprobs[len(self.ids) :]
            self.logprobs.extend([math.nan] * (len(self.ids) - len(self.logprobs)))
        if step.routed_experts:
            self.routed_experts = step.routed_experts
        if step.weight_versions:
            self._add_versions(step)

    def end(self, events: list[Event]) -> None:
        """Hand the reply to its episode, with its last events."""
        if self.ids:
            self.events += events
            self._on_end(self)

    def _add_versions(self, step: Step) -> None:
        """A later word on the same ids replaces an earlier one."""
        known = self.weight_versions
        for version, start, end in step.weight_versions:
            while known and known[-1][1] >= start:
                known.pop()
            if known:
                earlier, since, until = known.pop()
                if earlier == version and until >= start:
                    start = since
                else:
                    known.append((earlier, since, min(until, start)))
            known.append((version, start, end))
