"""When to stop checking an array that is rewritten before most calls, and when to try again.

Checking such an array is wasted, and rewriting watched memory is 3 to 10 times slower. The unit
here is one pass over the entry: a call for the whole has a weight of 1, and for a quarter, 0.25.
"""

_MAX_EXCESS_REWRITES = 3  # A cooldown starts when `excess_rewrites` reaches this.
_MIN_COOLDOWN_PASSES, _MAX_COOLDOWN_PASSES = 4, 64


class Backoff:
    __slots__ = ("_next_cooldown", "cooldown", "excess_rewrites")

    def __init__(self) -> None:
        self.excess_rewrites = 0.0  # Passes that found a rewrite, less those that did not.
        self.cooldown = 0.0  # Passes left without checks. The last one starts tracking again.
        self._next_cooldown = _MIN_COOLDOWN_PASSES

    def note_gain(self, weight: float = 1.0) -> None:
        """Count a check that saved most of an upload."""
        self.excess_rewrites = max(self.excess_rewrites - weight, 0.0)
        if not self.excess_rewrites:
            self._next_cooldown = _MIN_COOLDOWN_PASSES

    def note_rewrite(self, weight: float = 1.0) -> None:
        """Count a check that saved little. This may start a cooldown, twice as long as the last."""
        self.excess_rewrites += weight
        if self.excess_rewrites >= _MAX_EXCESS_REWRITES:
            # One more pass of rewrites will start the next cooldown.
            self.excess_rewrites = _MAX_EXCESS_REWRITES - 1
            self.cooldown = self._next_cooldown
            self._next_cooldown = min(2 * self._next_cooldown, _MAX_COOLDOWN_PASSES)
