"""Fetching within the memory budget, although an item's size is not known until it is asked for."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace

from omni_batch.io.budget import Account
from omni_batch.records import Media

Fetch = Callable[[Media], Media]

_current: ContextVar[Reservation | None] = ContextVar("reservation", default=None)


class NoRoom(BaseException):
    """A BaseException, so that handlers which retry or fail the row do not catch it."""

    def __init__(self, size: int) -> None:
        self.size = size  # the total that the reservation needed


def reserve(size: int) -> None:
    """A reader calls this before it buffers `size` bytes of the item that it is fetching.

    Raises `NoRoom` rather than wait, since a download that stood still would time out.
    """
    if reservation := _current.get():
        reservation.grow_to(reservation.used + size)


class Reservation:
    """Room for the media that one thread fetches and keeps together."""

    def __init__(self, fetch: Fetch, account: Account, size: int = 0) -> None:
        """`size` bytes have been taken from the account already."""
        self._fetch, self._account = fetch, account
        self._found: dict[Media, Media] = {}
        self.size, self.used = size, 0
        self._is_first_row = True  # it may exceed the limit if nothing else is in the account

    def fetch(self, media: Media) -> Media:
        if media not in self._found:
            token = _current.set(self)
            try:
                self._found[media] = found = self._fetch(media)
            finally:
                _current.reset(token)
            self.used += len(found.content) if isinstance(found.content, bytes) else 0
            if self.used > self.size:  # as when a file grew
                self._account.charge(self.used - self.size)
                self.size = self.used
        return self._found[media]

    def grow_to(self, size: int) -> None:
        if size > self.size:
            if not self._account.try_take(size - self.size, own=self.size if self._is_first_row else 0):
                raise NoRoom(size)
            self.size = size

    def end_row(self) -> None:
        """Further rows must fit within the limit."""
        size = max(self.used, min(self.size, self._account.limit))
        self._account.release(self.size - size)
        self.size, self._is_first_row = size, False

    def finish(self, kept: int) -> None:
        """Give back all but `kept` bytes, which the caller releases."""
        self._found.clear()
        self._account.release(self.size - kept)


class BoundedFetcher:
    """Any number of threads may fetch through it. Each waits while the account is full."""

    def __init__(self, fetch: Fetch, account: Account) -> None:
        self._fetch, self._account = fetch, account
        self._latest_size = 0  # reserved up front, so that few downloads have to restart

    def complete[T](self, rows: list[T], fill: Callable[[T, Fetch], None]) -> Iterator[tuple[list[T], int]]:
        """`fill` each row with its media. Yields them in as few groups as fit, each with the bytes that the
        caller is to release. Rows leave `rows` as they are yielded, so that it does not keep them alive."""
        wanted = self._latest_size
        while rows:
            self._account.take(wanted)
            reservation = Reservation(self._fetch, self._account, wanted)
            count = kept = 0
            try:
                while count < len(rows):
                    fill(rows[count], reservation.fetch)
                    count, kept = count + 1, reservation.used
                    reservation.end_row()
                self._latest_size = kept
            except NoRoom as refusal:
                # Doubling bounds the attempts at a row of many items, or at a download of unknown length.
                wanted = max(refusal.size - kept, 0 if count else 2 * wanted)
            finally:
                reservation.finish(kept)
            if count:
                yield [rows.pop(0) for _ in range(count)], kept

    def digested(self, media: Media) -> Media:
        """The item with the digest of its content, and no content."""
        found: list[Media] = []
        for _, size in self.complete(
            [media], lambda _, fetch: found.append(replace(fetch(media), content=None))
        ):
            self._account.release(size)
        return found[0]
