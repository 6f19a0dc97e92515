"""Resting whole sizes of copies, since even finding a call's line adds a fifth to one of 1 MiB.

Sizes go by powers of two, as a line's policies do. Like those, this is advice and has no lock.
"""

from typing import NamedTuple

from memotable.hook import costs
from memotable.hook.policy import LONGEST_REST, Policy
from memotable.traffic import Line, Reason, traffic

_IN_VAIN = 4  # A size rests when this many of its calls were looked up with nothing to pay for it.


class Rest(NamedTuple):
    """The call that began a size's rest. The calls in that rest are taken to be its line's."""

    line: Line
    policy: Policy
    seconds: float
    reason: Reason | None

    def repeat(self, nbytes: int) -> None:
        """Record a copy that its library makes unexamined and untimed."""
        line, policy, seconds, reason = self
        policy.resting -= 1
        line.add(nbytes, seconds, 0, reason)


class Rests:
    """The sizes of one direction. A rest hides every line, so what the others save puts it off."""

    def __init__(self) -> None:
        self._rests: dict[int, Rest] = {}
        self._balances: dict[int, float] = {}  # Each pays for finding this many lines.

    def find(self, nbytes: int) -> Rest | None:
        rest = self._rests.get(nbytes.bit_length())
        return None if rest is None or rest.policy.resting <= 0 or traffic.profiling else rest

    def end(self, nbytes: int) -> None:
        self._rests.pop(nbytes.bit_length(), None)

    def clear(self) -> None:
        self._rests.clear()

    def note_ours(self, nbytes: int, seconds: float) -> None:
        """Savings count up to what one rest could hide. Beyond that, looking would cost more."""
        size, usual = nbytes.bit_length(), nbytes / costs.STOCK_RATE
        balance = self._balances.get(size, 0.0) + max(usual - seconds, 0.0) / costs.FINDING
        self._balances[size] = min(balance, LONGEST_REST * usual / costs.FINDING)

    def note_resting(self, nbytes: int, rest: Rest) -> None:
        """A call has been traced to a line that rests."""
        if nbytes >= costs.SURE_WIN:
            return
        size = nbytes.bit_length()
        balance = self._balances.get(size, 0.0) - 1
        if balance <= -_IN_VAIN:
            self._rests[size], balance = rest, 0.0
        self._balances[size] = balance
