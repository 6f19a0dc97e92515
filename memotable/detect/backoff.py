"""When to stop checking an array that is rewritten before most calls, and when to try again.

Checking such an array is wasted, and rewriting watched memory is 3 to 10 times slower. Everything
here counts in passes over the entry, so a call for a slice has a weight of less than one.
"""

_LEAD = 3  # Checks stop when rewrites lead the other calls by this much.
_SHORTEST_COOLDOWN, _LONGEST_COOLDOWN = 4, 64


class Backoff:
    __slots__ = ("_next_cooldown", "cooldown", "lead")

    def __init__(self) -> None:
        self.lead = 0.0
        self.cooldown = 0.0  # The passes still to go, the last of which starts the checks again.
        self._next_cooldown = _SHORTEST_COOLDOWN

    def note_gain(self, weight: float = 1.0) -> None:
        """A check has saved most of an upload."""
        self.lead = max(self.lead - weight, 0.0)
        if not self.lead:
            self._next_cooldown = _SHORTEST_COOLDOWN

    def note_rewrite(self, weight: float = 1.0) -> None:
        """A check has saved little. This may start a cooldown, twice as long as the one before."""
        self.lead += weight
        if self.lead >= _LEAD:
            self.lead = _LEAD - 1  # One more pass of rewrites will start the next cooldown.
            self.cooldown = self._next_cooldown
            self._next_cooldown = min(2 * self._next_cooldown, _LONGEST_COOLDOWN)
