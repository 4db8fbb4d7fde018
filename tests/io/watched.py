from omni_batch.io.budget import Account


class WatchedAccount(Account):
    """Remembers the most that it has held."""

    peak = 0

    def charge(self, size):
        with self._changed:
            super().charge(size)
            self.peak = max(self.peak, self.held)
