"""The default store: the server's memory."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic

from rnnserve.errors import UnavailableError
from rnnserve.serving.limits import Tally
from rnnserve.serving.settings import Settings
from rnnserve.serving.streams.entry import VERSION_BYTES, least_size
from rnnserve.serving.streams.store import too_many_streams

_OBJECT_BYTES = 320  # that stand for one entry


@dataclass(slots=True)
class Held:
    expiry: float
    entry: bytes
    reserved: int  # so that an open stream can always go on

    def size(self, key: str) -> int:
        return max(self.reserved, len(self.entry)) + len(key) + _OBJECT_BYTES


class MemoryStore:
    """Streams may take half of `max_held_bytes`. Past a quarter, no entry grows beyond what is reserved for it."""

    def __init__(self, settings: Settings, held: Tally, clock: Callable[[], float] = monotonic) -> None:
        self._settings, self._held, self._clock = settings, held, clock
        self._bytes, self._ttl_s = 0, settings.stream_ttl_s
        self._entries: OrderedDict[str, Held] = OrderedDict()  # soonest to expire first
        self.empty_since: float | None = clock()  # None once it has taken up saved streams

    @property
    def count(self) -> int:
        return len(self._entries)

    async def get(self, key: str, *, renew: bool) -> bytes | None:
        return self.read(key, renew)

    async def swap(self, key: str, version: bytes | None, entry: bytes | None) -> bool:
        return self.write(key, version, entry)

    async def seconds_since_loss(self) -> float | None:
        return None if self.empty_since is None else self._clock() - self.empty_since

    async def sweep(self) -> None:
        self._expire()

    async def close(self) -> None:
        """It has no connection."""

    def read(self, key: str, renew: bool) -> bytes | None:
        found = self._live(key)
        if found and renew:
            found.expiry = self._clock() + self._ttl_s
            self._entries.move_to_end(key)
        return found.entry if found else None

    def write(self, key: str, version: bytes | None, entry: bytes | None) -> bool:
        old = self._live(key)
        if version != (None if old is None else old.entry[:VERSION_BYTES]):
            return False
        if entry is None:
            self._set(key, None)
            return True
        expiry = self._clock() + self._ttl_s
        if old is None or not entry.startswith(old.entry[:17]):  # its format and opening: so it is another stream
            new, share = Held(expiry, entry, least_size(entry)), 2
        elif len(entry) != len(old.entry):
            new, share = Held(expiry, entry, old.reserved), 4
        else:  # as after most chunks, there is nothing to count
            old.expiry, old.entry = expiry, entry
            self._entries.move_to_end(key)
            return True
        self._check_room(new.size(key) - (old.size(key) if old else 0), old is None, share)
        self._set(key, new)
        return True

    def items(self) -> Iterator[tuple[str, float, bytes, int]]:
        """Each key, the seconds that it has left, its entry, and the bytes reserved for it."""
        now = self._clock()
        return ((key, held.expiry - now, held.entry, held.reserved) for key, held in self._entries.items())

    def restore(self, key: str, seconds: float, entry: bytes, reserved: int) -> None:
        """Whatever the limits are now."""
        if seconds > 0:
            self._set(key, Held(self._clock() + min(seconds, self._ttl_s), entry, reserved))

    def _check_room(self, growth: int, is_new: bool, share: int) -> None:
        limit, most_bytes = self._settings.max_streams, self._settings.max_held_bytes // share
        if is_new:
            self._expire()
            if self.count >= limit:
                raise too_many_streams(limit)
        if growth > 0 and self._bytes + growth > most_bytes:
            raise UnavailableError(
                f"streams are holding their share of {self._settings.max_held_bytes} bytes (max_held_bytes); "
                "delete one, or wait for one to expire",
                code="too_many_streams",
            )

    def _expire(self) -> None:
        while self._entries and not self._live(next(iter(self._entries))):
            pass

    def _live(self, key: str) -> Held | None:
        found = self._entries.get(key)
        if found is not None and found.expiry < self._clock():
            self._set(key, None)
            return None
        return found

    def _set(self, key: str, new: Held | None) -> None:
        old = self._entries.pop(key, None)
        if new:
            self._entries[key] = new
        self._bytes += (new.size(key) if new else 0) - (old.size(key) if old else 0)
        # Streams that were saved under a higher limit must leave room for requests too.
        self._held.add(min(self._bytes, self._settings.max_held_bytes // 2) - self._held.own)
