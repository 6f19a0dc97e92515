"""Random steps of the model, with real signals and injected faults, for as long as asked.

make soak ARGS="--operations 1000000"
"""

import argparse
import collections
import itertools
import math
import random
import re
import time
import warnings

from lifetimes import no_daemon, no_gc
from signals import Striker, Timeout
from table_model import PLACES, RESOURCES, STREAMS, TICKS, VIEWS, Model

import memotable

_EPISODE, _CHECK_EVERY = 400, 10  # operations
_INTERRUPTED = 0.1  # This share of calls gets a signal, unless it ends before that lands.
# A clean-up is tried twice. If one of these calls fails and a signal takes the other try, the
# thread keeps our context or capture mode, as docs/limits.md says.
_RESTORING = {"pop", "exchange_capture_mode"}
_WEIGHTS = {
    "request": 40,
    "write": 20,
    "drop_result": 15,
    "spoil": 6,
    "replace_host": 4,
    "discard": 4,
    "move": 3,
    "insert": 2,
    "set_limit": 2,
    "slow_reader": 1,
    "slow_refresh": 1,
    "slow_copy": 1,
    "squeeze": 3,
    "crowd": 1,
    "reclaim": 1,
    "collect": 1,
    "destroy": 0.5,
}


class InterruptedModel(Model):
    def __init__(self, chance, totals):
        scale = 64 if chance.random() < 0.05 else 1
        super().__init__(chance.choice(list(RESOURCES)), chance.choice(["auto", "digest"]), scale)
        self._chance, self._totals = chance, totals
        self.strikes = collections.deque(maxlen=3)
        self.warning_in_doubt = False  # A signal came in the very call that met the fault.

    def _call(self, method, *arguments, **options):
        chance = self._chance
        if chance.random() > _INTERRUPTED:
            return super()._call(method, *arguments, **options)
        countdown = iter(range(int(chance.expovariate(1 / 150))))
        error = chance.choice([Timeout, KeyboardInterrupt])
        striker = Striker(lambda _: next(countdown, None) is None, error)

        def interrupted():
            failed, thread = self.faults.failed, self.emulator.driver._thread
            contexts, relaxed = list(thread.contexts), thread.relaxed
            try:
                result = striker.run(lambda: method(*arguments, **options))
            except error:
                self._totals["interrupts"] += 1
                self.strikes.append(striker.struck)
                if self.faults.failed != failed:
                    self.warning_in_doubt = True
                    if self.faults.failed in _RESTORING:
                        thread.contexts[:], thread.relaxed = contexts, relaxed
                return None
            assert striker.struck is None, f"an exception was lost in {striker.struck}"
            return result

        return super()._call(interrupted)

    def check(self):
        stats = self.table.stats()  # An interrupted call may or may not have been counted.
        self.answers = stats.hits + stats.misses + stats.refreshes
        try:
            super().check()
        except AssertionError as error:
            error.add_note("\n".join(["the last signals landed in", *self.strikes]))
            raise


def arguments_for(step, chance):
    pick = chance.choice
    host, flag, stream = pick([0, 0, 1, 2, 3]), chance.random() < 0.3, pick(STREAMS)
    rows = pick([(0, TICKS), (chance.randint(0, TICKS), chance.randint(0, TICKS))])
    if step == "request":
        how = pick(["asarray", "shared", "shared", "buffer", "lookup"])
        return how, host, pick(list(VIEWS)), stream, flag, rows, pick([None, None, None, "i2"])
    return {
        "write": (host, chance.randrange(1400)),
        "drop_result": (chance.randrange(10), flag),
        "replace_host": (host, flag),
        "discard": (host, rows),
        "move": (pick(PLACES),),
        "insert": (host, flag),
        "spoil": (chance.randrange(10), chance.randrange(1400)),
        "set_limit": (pick([0.3, 1, 1]),),
        "slow_reader": (host, stream, pick(STREAMS)),
        "slow_refresh": (host, stream, rows),
        "reclaim": (flag,),
        "slow_copy": (host, stream, pick(STREAMS)),
        "squeeze": (),
        "crowd": (),
        "collect": (),
        "destroy": (pick(PLACES),),
    }[step]


def run_episode(seed, totals):
    """Nothing may leak, except what a failed driver call has a warning own up to."""
    chance = random.Random(seed)
    with warnings.catch_warnings(record=True) as seen, no_daemon():
        warnings.simplefilter("always")
        model = InterruptedModel(chance, totals)
        if chance.random() < 0.5:
            model.faults.fail_at = chance.randrange(2000)
            model.faults.error = memotable.BackendError
        steps = chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=_EPISODE)
        for number, step in enumerate(steps, 1):
            getattr(model, step)(*arguments_for(step, chance))
            if not number % _CHECK_EVERY:
                model.check()
        leaked = model.finish()
    messages = [str(warning.message) for warning in seen]
    assert model.faults.failed or not messages, messages
    admitted = sum(map(int, re.findall(r"leaked (\d+) device", " ".join(messages))))
    # A CachingResource may have served a request with a block of twice its size.
    assert leaked <= 2 * admitted or model.warning_in_doubt, (leaked, model.faults.failed, messages)
    totals.update(operations=_EPISODE, faults=bool(model.faults.failed))


def soak(seed=0, operations=math.inf, seconds=math.inf):
    totals, deadline = collections.Counter(), time.monotonic() + seconds
    with no_gc():
        for episode in itertools.count(seed):
            if totals["operations"] >= operations or time.monotonic() > deadline:
                return totals
            try:
                run_episode(episode, totals)
            except BaseException as error:
                # First calls do more work, which moves the signals, so some episodes come before.
                error.add_note(f"to repeat episode {episode}: --seed {max(episode - 30, seed)}")
                raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="that of the first episode")
    limit = parser.add_mutually_exclusive_group()
    limit.add_argument("--operations", type=int)
    limit.add_argument("--seconds", type=float, default=60)
    asked, start = parser.parse_args(), time.monotonic()
    until = {"operations": asked.operations} if asked.operations else {"seconds": asked.seconds}
    done = soak(asked.seed, **until)
    counts = ", ".join(f"{done[name]:,} {name}" for name in ("operations", "interrupts", "faults"))
    print(f"{counts} in {time.monotonic() - start:.0f} s: no wrong value, misuse or silent leak")
