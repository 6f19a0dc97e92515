"""The table's side of a wrapper that names an array to the interposer: see `_native/wrappers.c`.

The library makes the whole call itself. If an upload of the named array's own bytes reaches the
driver meanwhile, `ask` may serve it. `note` then records the call's copies for its line.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from memotable._native import loader
from memotable.cache.calls import fill_bytes
from memotable.cache.counting import count_download, count_uncached
from memotable.cuda.context import Context
from memotable.cuda.driver import LEGACY, PER_THREAD, Stream
from memotable.diagnostics.traffic import DIRECTIONS, OUTCOMES, Reason, traffic
from memotable.hook.fallback import contain
from memotable.hook.state import HookedLibrary, HookState
from memotable.host import Span
from memotable.sizes import MiB

T = TypeVar("T")
FindOwner = Callable[[Any], tuple[object, Span] | None]

# Whether the table has queued the upload, the bytes that this has saved, why it has not saved
# more, and the context that the table has counted it in.
Answer = tuple[bool, int, Reason | None, Context | None]

Copied = tuple[int, int, int, float, float, int]  # See `_Listener.note` in _native/engine.pyi.

_MIN_MAPPED_BYTES = 32 * MiB  # glibc maps an allocation of this size anew, and reuses smaller ones.
_UNAVAILABLE: Answer = False, 0, Reason.UNAVAILABLE, None
_UNASKED: Answer = False, 0, None, None


class UploadListener:
    """`find_owner` gives a named object's owner and its addresses, or None. No error comes out."""

    def __init__(self, library: HookedLibrary, state: HookState, find_owner: FindOwner) -> None:
        self._library = library
        self._state = state
        self._find_owner = find_owner

    def call(self, source: object, stock: Callable[..., T], /, *args: Any, **options: Any) -> T:
        """Return `stock(*args, **options)`, whose upload may be of `source`."""
        result: T = loader.engine().call_naming(self, source, stock, args, options)
        return result

    def naming_nothing(
        self, stock: Callable[..., T], makes_result: bool = False
    ) -> Callable[..., T]:
        """A wrapper that only records the function's copies for the line that calls it.

        With `makes_result`, the function downloads only to memory that it has just allocated.
        """
        call = loader.engine().call_naming
        return lambda *args, **options: call(self, None, stock, args, options, makes_result)

    def ask(self, source: Any, copy: tuple[int, int, int, int, int]) -> Answer:
        start, nbytes, ptr, handle, stream_id = copy
        state = self._state
        try:
            if (store := state.open_store(self._library)) is None:
                return _UNAVAILABLE
            context = store.backend.current()
            owner, bounds = self._find_owner(source) or (None, (0, 0))
            reason: Reason | None = None
            if not context.primary:
                reason = Reason.UNMATCHED
            elif not bounds[0] <= start <= bounds[1] - nbytes:
                reason = Reason.UNNAMED if owner is None else Reason.TEMPORARY
            else:
                reason = state.rules.why_uncached(owner, bounds, (start, start + nbytes), nbytes)
            if reason is not None:
                count_uncached(store, context, nbytes)
                return False, 0, reason, context
            stream = LEGACY if handle < PER_THREAD else Stream(handle, None, -1 - stream_id)
            filled = fill_bytes(store, context, owner, bounds, start, nbytes, ptr, stream)
            reason = state.rules.note_cached(owner, nbytes, filled)
            return True, nbytes - filled.sent, reason, context
        except Exception as error:
            contain(error)
            return _UNAVAILABLE

    def note(self, copied: Copied, answer: Answer | None) -> None:
        direction, outcome, nbytes, seconds, waited, new_bytes = copied
        _, saved, reason, context = answer or _UNASKED
        library, store = self._library, self._state.store
        why_left = OUTCOMES[outcome]  # This is None unless the driver has made the copy.
        try:
            line = traffic.call_site(library.name, DIRECTIONS[direction])
            line.add(nbytes, seconds, saved, why_left or reason, not why_left, waited, new_bytes)
            if context is None:
                if why_left is not None or store is None or store.closed:
                    return
                context = store.backend.current()
                (count_download if direction else count_uncached)(store, context, nbytes)
            if not direction and store is not None and library.cap(context) is not None:
                store.enforce_caps()  # The library's own pool may just have grown.
        except Exception as error:
            contain(error)


class FileListener(UploadListener):
    """For uploads from a mapped file, which stock would first have read into an allocation."""

    def note(self, copied: Copied, answer: Answer | None) -> None:
        nbytes = copied[2]
        super().note((*copied[:5], nbytes if nbytes >= _MIN_MAPPED_BYTES else 0), answer)
