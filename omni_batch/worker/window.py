"""The rendered requests that are in the engine or waiting for it, bounded in rows and in bytes."""

import math
import os
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from omni_batch.io.channel import Channel

# After this long without an arrival, no more requests are on their way.
QUIET_S = 0.2


class Window:
    """While it is full nothing more is received, which holds back the render processes and so the reader."""

    def __init__(self, max_rows: int, max_bytes: int, gathering_s: float, max_shared_bytes: int = 0) -> None:
        """The engine holds one copy of a media item of up to `max_shared_bytes`, else one for each sample."""
        self._max_rows, self._max_bytes, self._gathering_s = max_rows, max_bytes, gathering_s
        self._max_shared_bytes = max_shared_bytes
        # By request id: its own bytes, and those of its shared items.
        self._sizes: dict[int, tuple[int, dict[str, int]]] = {}
        self._users: Counter[str] = Counter()
        self._bytes = 0
        self._arrived: list[Any] = []
        self._last_arrival = -math.inf
        self._changed = threading.Condition()

    def fill_from(self, renderers: Iterable[Channel], control: Channel) -> None:
        for channel in renderers:
            _forever(self._receive_requests, channel)
        _forever(self._receive_settings, control)

    def wait(self, timeout_s: float) -> float:
        """Wait for something to take, then for what follows close behind. Returns how long that took."""
        started = time.monotonic()
        with self._changed:
            self._changed.wait_for(lambda: self._arrived, timeout_s)
            deadline = time.monotonic() + self._gathering_s
            while self._arrived and self._has_room():
                if (left := min(deadline, self._last_arrival + QUIET_S) - time.monotonic()) <= 0:
                    break
                self._changed.wait(left)
        return time.monotonic() - started

    def take(self) -> list[Any]:
        with self._changed:
            arrived, self._arrived = self._arrived, []
        return arrived

    def release(self, request_ids: list[int]) -> None:
        if request_ids:
            with self._changed:
                for request_id in request_ids:
                    self._remove(*self._sizes.pop(request_id, (0, {})))
                self._changed.notify_all()

    def _receive_requests(self, channel: Channel) -> None:
        requests = channel.receive()
        with self._changed:
            for request in requests:
                self._changed.wait_for(self._has_room)
                self._admit(request)
                self._arrived.append(request)
                self._last_arrival = time.monotonic()
                self._changed.notify_all()

    def _admit(self, request: Any) -> None:
        shared = {name: size for name, size in request.media_bytes.items() if size <= self._max_shared_bytes}
        own = request.samples * (request.num_bytes + sum(request.media_bytes.values()) - sum(shared.values()))
        self._sizes[request.request_id] = (own, shared)
        self._bytes += own + sum(size for name, size in shared.items() if name not in self._users)
        self._users.update(shared.keys())

    def _remove(self, own: int, shared: dict[str, int]) -> None:
        self._bytes -= own
        for name, size in shared.items():
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                self._bytes -= size

    def _has_room(self) -> bool:
        return len(self._sizes) < self._max_rows and self._bytes < self._max_bytes

    def _receive_settings(self, channel: Channel) -> None:
        settings = channel.receive()
        with self._changed:
            self._arrived.append(settings)
            self._changed.notify_all()


def _forever(receive: Callable[[Channel], None], channel: Channel) -> None:
    def loop() -> None:
        try:
            while True:
                receive(channel)
        except ConnectionError:
            pass  # the runner sees the same death, and knows which rows it took along
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=loop, daemon=True).start()
