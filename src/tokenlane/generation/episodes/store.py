"""All the episodes of one server, within a size and an idle time. None is dropped to make room."""

import logging
from collections import OrderedDict, deque
from time import monotonic

from tokenlane.errors import Conflict, Unavailable, UnknownEpisode
from tokenlane.generation.episodes.episode import EPISODE_BYTES, Episode, Options, Usage
from tokenlane.tokenizer.core import Core

# The key that an episode belongs to, as its salt, and its id.
Name = tuple[bytes | None, str]
# So many names of expired episodes are remembered, for their 404.
_REMEMBERED = 10_000
_log = logging.getLogger("tokenlane")


class Episodes:
    """Only the event loop's thread touches it, except for `abandon`."""

    def __init__(self, max_bytes: int, idle_seconds: float) -> None:
        self.max_bytes = max_bytes
        self.expired = 0
        self._idle_seconds = idle_seconds
        self._usage = Usage()
        # The one that was asked for longest ago comes first.
        self._open: OrderedDict[Name, Episode] = OrderedDict()
        self._expired_names: OrderedDict[Name, None] = OrderedDict()
        self._abandoned: deque[Name] = deque()

    def measure(self) -> tuple[int, int]:
        """How many episodes there are, and their bytes."""
        self._sweep()
        return len(self._open), self._usage.bytes

    def open(self, name: Name, options: Options, core: Core) -> Episode:
        """Opening it again changes nothing, so a caller may retry."""
        episode = self._find(name)
        if episode is None:
            self.check_room(EPISODE_BYTES)
            self._expired_names.pop(name, None)
            episode = self._open[name] = Episode(options, core, self._usage)
        elif episode.options != options:
            raise Conflict(
                f"The episode {name[1]!r} is open with other options. Delete it first, or choose "
                "another id."
            )
        return episode

    def get(self, name: Name) -> Episode:
        if episode := self._find(name):
            return episode
        if name in self._expired_names:
            raise UnknownEpisode(
                f"The episode {name[1]!r} has expired, as it was idle for {self._idle_seconds:g} "
                "seconds. Read episodes sooner, or raise the server's --episode-idle-timeout."
            )
        raise UnknownEpisode(
            f"The episode {name[1]!r} is unknown: it was not opened on this server with this key, "
            "or it was deleted, or it expired long ago. Open it with PUT /episodes/{id}."
        )

    def delete(self, name: Name) -> None:
        self.get(name).close()
        del self._open[name]

    def abandon(self, name: Name) -> None:
        """Have it deleted soon, if it is still there. A finalizer may call this at any moment."""
        self._abandoned.append(name)

    def check_room(self, size: int) -> None:
        self._sweep()
        if self._usage.bytes + self._usage.reserved + size > self.max_bytes:
            raise Unavailable(
                f"The {self.max_bytes / 2**20:g} MiB for episodes are full. Delete those that you "
                "have read, or raise the server's --episode-memory-mib."
            )

    def _find(self, name: Name) -> Episode | None:
        self._sweep()
        episode = self._open.get(name)
        if episode:
            episode.asked_at = monotonic()
            self._open.move_to_end(name)
        return episode

    def _sweep(self) -> None:
        while self._abandoned:
            if episode := self._open.pop(self._abandoned.popleft(), None):
                episode.close()
        oldest_allowed = monotonic() - self._idle_seconds
        idle = []
        for name, episode in self._open.items():
            if episode.asked_at > oldest_allowed:
                break
            if not episode.running and episode.answered_at <= oldest_allowed:
                idle.append(name)
        for name in idle:
            self._expire(name)

    def _expire(self, name: Name) -> None:
        episode = self._open.pop(name)
        episode.close()
        self.expired += 1
        self._expired_names[name] = None
        if len(self._expired_names) > _REMEMBERED:
            self._expired_names.popitem(last=False)
        _log.warning("An idle episode of %d turns has expired.", len(episode.turns))
