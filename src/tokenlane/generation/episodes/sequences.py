"""An episode's sequences, as a trainer takes them."""

import math
from array import array
from collections.abc import Iterator
from typing import Any

import msgspec

from tokenlane.engines.image_markers import data_url
from tokenlane.generation.episodes.episode import Episode, Fork, Turn
from tokenlane.prompt import Run, join_ids

Object = dict[str, Any]


def sequences_of(episode: Episode) -> Iterator[Object]:
    """They are those of this moment, however late they are read."""
    return map(sequence_of, turns_by_sequence(episode), list(episode.forks))


def turns_by_sequence(episode: Episode) -> list[list[Turn]]:
    turns: list[list[Turn]] = [[] for _ in episode.tips]
    for turn in episode.turns:
        turns[turn.sequence].append(turn)
    return turns


def sequence_of(turns: list[Turn], fork: Fork | None) -> Object:
    last = turns[-1]
    count = last.reply.count
    mask = [0] * count
    logprobs: list[float | None] = [None] * count
    for turn in turns:
        own = slice(turn.start, turn.reply.count)
        mask[own] = [1] * (own.stop - own.start)
        logprobs[own] = [p if math.isfinite(p) else None for p in array("d", turn.logprobs)]
        for place in turn.extras.supplied if turn.extras else ():
            mask[turn.start + place] = 0
            logprobs[turn.start + place] = None
    media = [
        {"offset": item.offset, "length": item.length, "hash": item.hash, "url": data_url(item)}
        for item in last.media
    ]
    return {
        "token_ids": list(join_ids([Run(last.node.json(), count)])),
        "mask": mask,
        "logprobs": logprobs,
        "turns": list(map(_turn, turns)),
        "fork": msgspec.to_builtins(fork),
        "media": media,
    }


def _turn(turn: Turn) -> Object:
    start = turn.start
    end = turn.reply.count
    fields: Object = {
        "start": start,
        "end": end,
        "request_id": turn.request_id,
        "finish_reason": turn.finish_reason,
    }
    extras = turn.extras
    if extras and extras.weight_versions:
        fields["weight_versions"] = [
            {"version": version, "start": start + first, "end": min(start + last, end)}
            for version, first, last in extras.weight_versions
            if start + first < end
        ]
    if extras and extras.routed_experts:
        fields["routed_experts"] = extras.routed_experts
        fields["routed_experts_start"] = extras.experts_start
    return fields
