"""What one line's timings have shown: whose copy is quicker there, and whether caching pays.

A line has a policy for each power of two in size. A small copy is slower by the byte than a large
one and has less to gain, so neither says much about the other.

All of this is only advice, so threads update it without a lock.
"""

import math
from collections import deque
from collections.abc import Sized

from memotable.device.context import Context
from memotable.hook import costs
from memotable.traffic import Reason

LONGEST_REST = 256  # In calls.
_REFILLS = 4  # After this many uploads in a row from refilled buffers, the line rests.
_HEATS = 3  # A race times each side this many times.
_FIRST_TERM, _LONGEST_TERM = 64, 4096  # The winner then makes this many copies.
# The rest are counted in uncached copies. A fill, or a later call, counts for no more than this,
# since a longer one has probably waited for something else.
_DEAREST_FILL, _DEAREST_CALL, _DEAREST_HIT = 8, 3, 2
_PATIENCE = 4  # A filled mirror may lose this much before it is given up.
_MOST_CREDIT = 64
# A mirror may also lose this share of a rewrite's faults, since one slice says little of the rest.
_TOLERATED = 1 / 4
_SOURCES = 4  # The allocator hands a loop's temporaries no more addresses than this.


class Race:
    """Chooses between the engine and the library's own copy."""

    __slots__ = ("_best", "_calls", "_ours_won", "_term")

    def __init__(self) -> None:
        self._best = [math.inf, math.inf]  # The library's seconds for a byte, and ours.
        self._calls = 0
        self._ours_won = True
        self._term = _FIRST_TERM

    def ours_is_next(self) -> bool:
        return not self._calls % 2 if self._calls < 2 * _HEATS else self._ours_won

    def note(self, ours: bool, pace: float) -> None:
        """The quickest heat counts, since any can be held up by the stream or the system."""
        self._calls += 1
        if self._calls <= 2 * _HEATS:
            self._best[ours] = min(self._best[ours], pace)
            self._ours_won = self._best[True] < self._best[False]
        elif self._calls >= 2 * _HEATS + self._term:
            self._best, self._calls = [math.inf, math.inf], 0
            self._term = min(2 * self._term, _LONGEST_TERM)


class Account:
    """The seconds that one owner's mirrors have cost and saved. It keeps no array alive."""

    __slots__ = (
        "_faults",
        "_paces",
        "downloaded",
        "gain",
        "invested",
        "key",
        "mirrors",
        "policy",
        "rewrite",
    )

    def __init__(self, policy: "Policy", key: int, mirrors: Sized) -> None:
        self.policy = policy  # That of the line that had them made.
        self.key = key
        self.mirrors = mirrors  # The table empties this when they go, for any reason.
        self.invested = costs.TEARDOWN  # Filling them took this much longer than plain copies.
        self.downloaded = False  # A download has filled them, and has yet to come back.
        self.gain = 0.0  # Later calls took this much less, lately.
        self.rewrite = 0.0  # Page faults would add this to a rewrite of all that they hold.
        self._faults = 0.0  # The calls since the last unchanged one have been charged these.
        # The fewest seconds that a byte has taken, by the logarithms of the bytes asked and sent.
        self._paces: dict[tuple[int, int], float] = {}

    def invest(self, extra: float, uncached: float) -> None:
        extra = min(max(extra, 0.0), _DEAREST_FILL * uncached)
        self.invested += extra
        self.policy.stake += extra

    def note_protected(self, nbytes: int) -> None:
        """The most counts, since the call that finds a rewrite may also end the watch."""
        self.rewrite = max(self.rewrite, costs.write_faults(nbytes))

    def faults_for(self, changed: int) -> float:
        """The seconds that these mirrors have added to the program's writes to so many bytes."""
        return min(costs.write_faults(changed), self.rewrite)

    def weigh(self, seconds: float, uncached: float, nbytes: int, sent: int) -> float:
        """The seconds to count for a call. As in a race, the quickest of those alike counts.

        A refresh can really take as long as a fill, but only a second one shows that it does.
        """
        kind = nbytes.bit_length(), sent.bit_length()
        refresh = _DEAREST_FILL if kind in self._paces else _DEAREST_CALL
        self._paces[kind] = pace = min(self._paces.get(kind, math.inf), seconds / nbytes)
        return min(pace * nbytes, (refresh if sent else _DEAREST_HIT) * uncached)

    def earn(self, seconds: float, uncached: float, faults: float, changed: float) -> bool:
        """Note a call that the filled mirror has served. Return whether it is worth keeping.

        `changed` is the share of its host bytes that had been written. Their `faults` can take
        far longer than any copy, so they count in full, and hits may save up for one rewrite.
        """
        policy = self.policy
        policy.returned += self.downloaded
        self.downloaded = False
        self._faults = self._faults + faults if changed else 0.0
        saved = uncached - seconds - faults
        self.gain = min(self.gain + saved, _PATIENCE * uncached + self.rewrite)
        policy.debt = max(policy.debt - saved, -_MOST_CREDIT * uncached - self.rewrite)
        policy.stake = max(policy.stake - saved, 0.0)
        if self.gain > -_PATIENCE * uncached - _TOLERATED * self.rewrite:
            return True
        # No call will find the faults in the mirror's other slices, so they are taken to be alike.
        policy.debt += max(self.rewrite * min(changed, 1) - self._faults, 0.0)
        return False


class Policy:
    """A line in debt makes no new mirror. Each uncached copy pays off a little."""

    __slots__ = (
        "_accounts",
        "_pace",
        "_rest",
        "_sources",
        "_timings",
        "_untried",
        "context",
        "debt",
        "race",
        "reason",
        "refills",
        "resting",
        "returned",
        "stake",
    )

    def __init__(self) -> None:
        self._accounts: deque[Account] = deque()  # They are charged once their mirrors have gone.
        self._pace = math.inf  # The fewest seconds that an uncached byte has taken.
        self._timings = 0  # It is the least of this many.
        self._untried = 0.0  # Since the last trial, cached calls have cost this many usual copies.
        self._rest = 0  # The length of the next rest.
        self._sources: deque[int] = deque(maxlen=_SOURCES)  # Where its last uploads began.
        self.refills = 0  # This many in a row began at one of those.
        self.resting = 0  # This many calls go to the library unexamined, for `reason`.
        self.reason = Reason.UNMATCHED
        self.race = Race()
        self.debt = 0.0  # In seconds, as is the next.
        self.stake = 0.0  # Mirrors, living or not, and looking for repeats have yet to save this.
        self.returned = 0  # For each download that is uploaded again, one more is remembered.
        self.context: Context | None = None  # That of the last copy that we made.

    def note_source(self, start: int, nbytes: int, reason: Reason) -> None:
        """Note an uncached upload from this address. A run of refills puts the line to rest."""
        if start in self._sources:
            self.refills += 1
        else:
            self._sources.append(start)
            self.refills = 0
        if self.refills >= _REFILLS:
            self.note_declined(nbytes, reason)

    def uncached_seconds(self, nbytes: int) -> float:
        return nbytes * self._pace if self._pace < math.inf else nbytes / costs.STOCK_RATE

    def note_uncached(self, nbytes: int, seconds: float) -> None:
        self._pace = min(self._pace, seconds / nbytes)
        self._timings += 1

    def note_cached(self, nbytes: int, seconds: float, faults: float) -> None:
        """Cached calls are judged by the pace, so while that is in doubt they pay for trials.

        A line that caches from its second call has timed only its first, which was cold and may
        have started CUDA. Beside that one, any entry would seem to pay.
        """
        if 0 < self._timings < 2 * _HEATS:
            usual = nbytes / costs.STOCK_RATE
            self._untried += min(seconds / usual, _DEAREST_CALL) + faults / usual

    def takes_trial(self) -> bool:
        """Whether this upload is to be timed without its entry. Credit so far is in doubt too."""
        if is_due := self._untried * costs.RISKED >= 1:
            self._untried, self.debt = 0.0, max(self.debt, 0.0)
        return is_due

    def repay(self, nbytes: int) -> None:
        share = costs.RISKED * self.uncached_seconds(nbytes)
        self.stake = max(self.stake - share, 0.0)
        if self.debt > 0:
            self.debt = max(self.debt - share, 0.0)

    def note_declined(self, nbytes: int, reason: Reason) -> None:
        """Declining takes time, so a line that we keep declining is examined ever less often."""
        self.reason, self.resting = reason, self._rest
        self._rest = min(4 * self._rest or 1, LONGEST_REST)
        self.repay(self.resting * nbytes)

    def note_examined_in_vain(self, seconds: float, nbytes: int, reason: Reason) -> None:
        """The library has won a copy. Only looking at each one finds repeats, but that is a bet."""
        self.stake += min(seconds, _DEAREST_CALL * self.uncached_seconds(nbytes))
        if self.stake > costs.MOST_AT_STAKE:
            self.note_declined(nbytes, reason)

    def note_taken(self, context: Context | None) -> None:
        self.refills, self._rest, self.context = 0, 0, context

    def open(self, key: int, mirrors: Sized) -> Account:
        self._accounts.append(account := Account(self, key, mirrors))
        return account

    def settle(self) -> list[Account]:
        """Charge the line for some of the accounts whose mirrors have gone, and return those.

        Temporaries die young, so this looks at the newest, and at two of the others in turn.
        """
        accounts, ended = self._accounts, []
        for turn in range(min(len(accounts), 3)):
            try:
                account = accounts.popleft() if turn else accounts.pop()
            except IndexError:
                break
            if account.mirrors:
                accounts.append(account)
            else:
                self.debt += account.invested
                ended.append(account)
        return ended
