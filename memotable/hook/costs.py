"""What is known about the costs of a copy before any has been timed.

The rates are those of an H200 with 16 cores of an Intel Xeon, for arrays that are not in the CPU's
cache. They decide only how a copy is made, and never a result.
"""

from memotable._native import loader
from memotable._native.cores import usable_cores
from memotable.detect.digest import PIECE
from memotable.host.memory import PAGE
from memotable.sizes import MiB

# Below this, a hit saves little, and deciding costs an array that never hits over a tenth.
SMALLEST = 1 * MiB
# From this size the engine beats every library, on as few as two cores.
SURE_WIN = 16 * MiB
RISKED = 0.02  # Bets that never pay may cost this share of the copies' time.

# These are in seconds.
# Below `SURE_WIN`, finding repeats and making their entries take many hits to pay, and the program
# may end first. So one line may have only this much invested in them.
MOST_AT_STAKE = 0.05
TEARDOWN = 150e-6  # Ending a mirror's watch and freeing it take this long.
FINDING = 25e-6  # Finding the line that has made a call takes this long.
_WRITE_FAULT = 1.5e-6  # The first write to a watched page takes this much longer.
_LOOKUP = 25e-6  # A cached call takes this much more Python than an uncached one.
_LATENCY = 80e-6  # Any upload takes this long.

# These are in bytes a second. Memory bounds all threads' hashing, and the link their uploads.
STOCK_RATE = 9e9
_HASH_ON_ONE_THREAD, _MEMORY = 4.5e9, 80e9
_UPLOAD_ON_ONE_THREAD, _LINK = 7e9, 50e9


def _copiers() -> int:
    return 1 if loader.why_unavailable() else usable_cores()


def engine_wins(nbytes: int) -> bool:
    """False means only that it is not sure to."""
    return nbytes >= SURE_WIN and _copiers() > 1


def hashing_pays(nbytes: int) -> bool:
    """Whether a hit that must hash the array is quicker than our own upload of it."""
    copiers = _copiers()
    hashers = copiers if copiers > 1 and loader.hash_functions() else 1
    busiest = max(min(nbytes, PIECE), nbytes / hashers)  # A piece is hashed by one thread.
    hit = _LOOKUP + max(busiest / _HASH_ON_ONE_THREAD, nbytes / _MEMORY)
    return hit < _LATENCY + nbytes / min(copiers * _UPLOAD_ON_ONE_THREAD, _LINK)


def write_faults(nbytes: int) -> float:
    """The seconds that a watch has added to the program's own writes to this many bytes."""
    return nbytes / PAGE * _WRITE_FAULT
