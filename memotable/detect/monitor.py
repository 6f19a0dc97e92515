"""Which ranges of an entry are valid, and the choice of the cheapest sound detector for each.

A valid range is in one of three states, and a check moves it down this list where it can:

    unrecorded   Nothing was noted when it was sent. A check reads its digests back from the device.
    digested     It is a piece of the DigestDetector. Under "auto", a check also starts to watch it.
    watched      It is no piece, and the WatchDetector vouches for it.
"""

import ctypes
import os
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from xxhash import xxh3_128_digest as digest

from memotable.cuda.driver import Driver
from memotable.detect.backoff import Backoff
from memotable.detect.base import DetectorLostError
from memotable.detect.digest import PIECE, DigestDetector, is_too_long
from memotable.detect.registry import PINNED
from memotable.detect.watch import Questions, WatchDetector
from memotable.host import Span
from memotable.host.image import CopyPlan, Image
from memotable.host.mappings import backing
from memotable.host.memory import PAGE, merge, subtract
from memotable.host.packing import digest_pieces, pack
from memotable.host.ranges import RangeSet, clip, round_out, total
from memotable.sizes import KiB, MiB

# Below this, hashing is as quick as asking the kernel.
SMALL = 128 * KiB
# Below these, arming and hashing would slow a first upload by much, so they wait for a check.
WATCH_AT_ONCE, _HASH_AT_ONCE = 4 * MiB, 16 * MiB

_TRUSTED, _REWRITTEN = "trusted", "rewritten before most calls"

# A slice of this is three times as quick to make as `bytes_at`. Like that, it is never stored.
_piece_at = (ctypes.c_char * PIECE).from_address

ReadBack: TypeAlias = Callable[[list[Span]], list[bytes]]  # It digests the device's copy of pieces.


def why_only_digests(driver: Driver | None) -> str | None:
    """Kernels may read host arrays where they lie, and write protection would get in their way."""
    if os.environ.get("CUPY_ENABLE_UMP", "0") != "0":
        return "CUPY_ENABLE_UMP lets kernels use host memory"
    if driver is not None and driver.memory_model(driver.current_device()).host_page_tables:
        return "the device shares the host's page tables"
    return None


class Proof:
    """How to show that a range is current. A caller keeps it, and `Monitor.recheck` fills it in."""

    __slots__ = ("epoch", "hashed", "mode", "pieces", "questions", "span", "watched")

    mode: str
    pieces: list[tuple[int, int, bytes]]  # Each has its range and its digest.
    hashed: int  # A watch's two ends are not worth counting.
    watched: Span  # The watch vouches for this range, if its `questions` find nothing.
    questions: Questions | None

    def __init__(self, span: Span) -> None:
        self.span = span
        self.epoch: object = None  # The fields above hold while this is the monitor's.


def _within(spans: list[Span], bounds: Span) -> list[Span]:
    return [part for span in spans if (part := clip(span, bounds))[0] < part[1]]


def _is_acted_on(wish: int) -> bool:
    """A refusal of a watch rarely ends, so only the 1st, 2nd, 4th, 8th... wish is acted on."""
    return wish.bit_count() == 1


class Monitor:
    """It holds no reference to the array. The entry's lock serializes its calls."""

    __slots__ = (
        "_armed",
        "_attempts",
        "_backoff",
        "_bounds",
        "_can_split",
        "_digests",
        "_driver",
        "_epoch",
        "_image",
        "_may_shrink",
        "_nbytes",
        "_watch",
        "generation",
        "hashed",
        "reason",
        "valid",
    )

    def __init__(self, driver: Driver, image: Image, bounds: Span, can_split: bool) -> None:
        self._driver = driver
        self._image = image
        self._bounds = bounds  # The owner's addresses, which one watch covers.
        self._can_split = can_split  # A watch splits the mapping that it lies in.
        self._may_shrink: bool | None = None  # The kernel is asked only when this matters.
        self._digests = DigestDetector(image)
        self._watch: WatchDetector | None = None
        self._armed: Span | None = None  # The last check has just re-armed this range.
        self._attempts = 0  # The times that a watch was wanted.
        self._backoff: Backoff | None = None
        self._epoch = object()  # A new one ends all proofs, when ranges or their detectors change.
        self.valid = RangeSet()  # The device held the host's values here at the last check.
        self._nbytes = 0  # The size of `valid`.
        self.generation = 0  # It changes whenever a valid range stops being so.
        self.hashed = 0  # In bytes, until the table takes them for its counter.
        self.reason = "small"

    @property
    def method(self) -> str:
        if self._watch is not None:
            return "watch"
        return {_TRUSTED: "trust", _REWRITTEN: "none"}.get(self.reason, "digest")

    def hashes(self, mode: str) -> bool:
        """Whether a check would read all of its range, now and later."""
        refused = self._watch is None and (self._attempts > 0 or mode != "auto")
        return bool(self.valid) and mode != "trust" and (refused or mode == "digest")

    # Checking

    def recheck(self, proof: Proof, mode: str) -> bool:
        """Whether the proof's range is current. False only means that it takes a `check`."""
        is_ready = proof.epoch is self._epoch and proof.mode == mode
        if not (is_ready or self._prepare(proof, mode)):
            return False
        if proof.hashed >= SMALL and mode == "auto":  # A check would wish for a watch.
            if _is_acted_on(self._attempts + 1):
                return False
            self._attempts += 1
        self.hashed += proof.hashed
        image, watch = self._image, self._watch
        for start, stop, expected in proof.pieces:
            if image.plain:
                found = digest(memoryview(_piece_at(image.address + start))[: stop - start])
            else:
                [found] = digest_pieces(image, [(start, stop)])
            if found != expected:
                self.invalidate((start, stop))  # A check need not hash it again.
                return False
        if proof.questions is None:
            return True
        return watch is not None and watch.is_clean(proof.watched, proof.questions)

    def _prepare(self, proof: Proof, mode: str) -> bool:
        """False if a check would do more than compare, or would hash on several threads."""
        span, backoff = proof.span, self._backoff
        if mode == "paranoid" or not self.valid.covers(span) or (backoff and backoff.lead):
            return False
        watch = None if mode == "trust" else self._watch
        if watch is not None and mode != "auto":
            return False
        pieces, nbytes, questions = [], 0, None
        low, high = span  # Outside these bounds, digests cover all of it.
        for start, stop, known in () if mode == "trust" else self._digests.pieces.overlapping(span):
            nbytes += stop - start
            if known is None or nbytes > (PIECE if watch is None else SMALL - 1):
                return False
            if is_too_long(stop - start, span):
                return False
            if self._readable(span, (start, stop)) != (start, stop):
                return False
            pieces.append((start, stop, known))
            if start <= low:
                low = stop
            elif stop >= high:
                high = start
        if low < high and mode != "trust":
            if watch is None:
                return False
            questions = watch.questions((low, high))
        proof.pieces, proof.hashed = pieces, nbytes if watch is None else 0
        proof.watched, proof.questions = (low, high), questions
        proof.mode, proof.epoch = mode, self._epoch
        return True

    def check(self, span: Span, mode: str, read_back: ReadBack, lookup: bool) -> list[Span]:
        """The ranges of `span` that the device lacks, or that have changed on the host."""
        absent, self._armed = self.valid.gaps(span), None
        if absent == [span] or self._cools_down(span, mode, lookup):
            return [span]
        by_pages = self._watch is not None
        if mode != "trust":
            if mode == "digest" and self._watch is not None:
                self._stop_watching(f"validate={mode!r}")
            if self._watch is not None:
                self._check_watched(self.valid.spans(span) if absent else [span])
            self._check_digested(span, mode, read_back)
        missing = self.valid.gaps(span)
        if mode == "auto":
            self._weigh(span, total(missing) - total(absent), by_pages)
            if self._cooldown:
                return [span]
        return missing

    def _check_watched(self, valid: list[Span]) -> None:
        assert self._watch is not None
        pieces = self._digests.pieces
        parts = [gap for part in valid for gap in pieces.gaps(part)]
        if not parts:
            return
        hull = parts[0][0], parts[-1][1]
        try:
            changed = self._watch.changed(hull)
        except DetectorLostError as error:
            self._lose_watch(error)
            return
        for dirty in changed:
            for gap in pieces.gaps(dirty):  # Digests speak for the rest, which may never be armed.
                self.invalidate(gap)
        self._armed = hull

    def _check_digested(self, span: Span, mode: str, read_back: ReadBack) -> None:
        digests = self._digests
        if not (items := digests.pieces.overlapping(span)):
            return
        for start, stop, _ in {items[0], items[-1]}:
            if (part := self._readable(span, (start, stop))) != (start, stop):
                digests.track([part, *subtract((start, stop), [part])])
                items, self._epoch = digests.pieces.overlapping(span), object()
        if unrecorded := [(start, stop) for start, stop, known in items if known is None]:
            digests.record(unrecorded, read_back(unrecorded))
            self._explain(mode, total(unrecorded))
        pieces = [(start, stop) for start, stop, _ in items]
        nbytes = total(pieces)
        # The watch is armed first, so it sees whatever is written too late for these digests.
        armed = mode == "auto" and nbytes >= SMALL and self._arm(merge(pieces)) is not None
        before = digests.hashed
        for piece in self._hand_over(span) if armed else digests.changed(span):
            self.invalidate(piece)
        if self._watch is None or nbytes >= SMALL:  # A watch's two ends are not worth counting.
            self.hashed += nbytes if armed else digests.hashed - before

    def _readable(self, span: Span, piece: Span) -> Span:
        """The part of a piece that a check of `span` may read on the host.

        A file or an mmap may have been cut short since the piece was sent, and reading past its end
        kills the process. So the piece is cut, and its parts get their digests from the device.
        """
        image = self._image
        if image.plain:
            span = image.offsets(round_out(image.addresses(span), PAGE))
        if (part := clip(piece, span)) == piece:
            return piece
        if self._may_shrink is None:
            kind = backing(self._bounds)
            self._may_shrink = not self._can_split or (kind is not None and kind.file)
        return part if self._may_shrink else piece

    def _hand_over(self, span: Span) -> list[Span]:
        """As `DigestDetector.changed`. Afterwards only what the watch cannot cover has digests."""
        assert self._watch is not None
        digests, changed = self._digests, []
        items, ends = digests.pieces.overlapping(span), []
        for start, stop, expected in items:
            if outside := subtract((start, stop), [self._watch.covered]):
                # Both digests come from one copy, or a racing writer could show each another value.
                digests.pieces.replace((start, stop))
                pack(self._image, start, copy := np.empty(stop - start, np.uint8), quiet=True)
                if digest(copy.data) != expected:
                    changed.append((start, stop))
                else:
                    ends += [((a, b), digest(copy.data[a - start : b - start])) for a, b in outside]
        changed += digests.compare(digests.pieces.overlapping(span))
        digests.forget(span)
        digests.record([piece for piece, _ in ends], [value for _, value in ends])
        self._epoch = object()
        return changed

    def invalidate(self, span: Span) -> None:
        """The device's copy of `span` is out of date, or has gone."""
        self._epoch = object()
        if self.valid.overlapping(span):
            self.generation += 1
            span = self._digests.forget(span)
            self._nbytes -= total(self.valid.spans(span))
            self.valid.replace(span)

    # Sending

    def plan(self, spans: list[Span], mode: str, fresh: bool, can_read_back: bool) -> CopyPlan:
        """Start to track `spans`, which are about to be sent. `commit` must follow the copy.

        They are `fresh` if nothing suggests that they will be asked for again. With
        `can_read_back`, a check could read the device's copy without waiting for the user's work.
        """
        self._epoch = object()
        image, nbytes, first = self._image, total(spans), not self.valid
        armed, self._armed = self._armed, None
        if armed and self._watch is not None and armed[0] <= spans[0][0] < spans[-1][1] <= armed[1]:
            return CopyPlan(image, spans)
        if mode == "trust" or self._cooldown:
            self._explain(mode, nbytes)
            self._digests.track(spans)
            return CopyPlan(image, spans)
        can_wait = fresh and first and image.plain and can_read_back and mode != "paranoid"
        if self._watch is None:
            self._explain(mode, nbytes)
        worth_a_watch = mode == "auto" and nbytes >= (WATCH_AT_ONCE if fresh and first else SMALL)
        is_watched = self._watch is not None or worth_a_watch
        if is_watched and (inner := self._arm(spans, is_sending=True)) is not None:
            assert self._watch is not None
            ends = [end for span in spans for end in subtract(span, [self._watch.covered])]
            return CopyPlan(image, inner, self._digests.track(ends) if ends else ())
        pieces = self._digests.track(spans)
        # Digests need a staged copy, and the driver is quicker at reading these by itself.
        reads_pinned = fresh and image.plain and self.reason == PINNED and mode != "paranoid"
        if nbytes >= SMALL and (reads_pinned or (can_wait and nbytes < _HASH_AT_ONCE)):
            return CopyPlan(image, spans)
        self.hashed += nbytes
        return CopyPlan(image, (), pieces)

    def plan_first(self, span: Span, mode: str, fresh: bool, can_read_back: bool) -> CopyPlan:
        """As `plan`, for the first range of a plain image. It is quicker for a small one."""
        nbytes = span[1] - span[0]
        if mode == "auto" and nbytes < SMALL:
            self.hashed += nbytes
            return CopyPlan(self._image, (), [span])
        return self.plan([span], mode, fresh, can_read_back)

    def commit(self, plan: CopyPlan, digests: list[bytes]) -> None:
        """The plan's copy has been queued, and `digests` are those that it asked for."""
        if self._watch is not None:
            self._watch.finish_searches()
        self._digests.record(plan.digested, digests)
        for span in (*plan.spans, *plan.digested):
            self.valid.add(span)
            self._nbytes += span[1] - span[0]

    def adopt(self, span: Span, mode: str) -> None:
        """The device is said to hold the host's values of `span` already."""
        plan = self.plan([span], mode, fresh=False, can_read_back=False)
        self.commit(plan, digest_pieces(self._image, plan.digested))

    def _explain(self, mode: str, nbytes: int) -> None:
        """Note why ranges of this size are about to be tracked without a watch."""
        if self._cooldown or self._watch:
            return
        if mode == "trust":
            self.reason = _TRUSTED
        elif nbytes < SMALL:
            self.reason = "small" if self.reason in (_TRUSTED, _REWRITTEN) else self.reason
        elif mode != "auto":
            self.reason = f"validate={mode!r}"
        elif self._driver.pinned_span(self._image.address):
            self.reason = PINNED
        elif not self._attempts:
            self.reason = "not yet watched"

    # The watch

    def _arm(self, spans: list[Span], is_sending: bool = False) -> list[Span] | None:
        """The parts of `spans` that the watch now tracks. One is started if that is worth a try."""
        try:
            if self._watch is None:
                self._attempts += 1
                if not _is_acted_on(self._attempts):
                    return None
                self._start_watching()
            assert self._watch is not None
            parts = _within(spans, self._watch.covered)
            self._watch.track(parts, is_sending)
        except DetectorLostError as error:
            attempts = self._attempts
            self._lose_watch(error)
            self._attempts = attempts
            return None
        return parts

    def _start_watching(self) -> None:
        if (cause := why_only_digests(self._driver)) is not None:
            raise DetectorLostError(cause)
        if not self._can_split and (kind := backing(self._bounds)) is not None and kind.anonymous:
            raise DetectorLostError("a mapping that may be resized")
        self._epoch = object()
        self._watch = WatchDetector(self._image, self._bounds, self._driver)
        self._watch.open()
        self.reason = "private memory"

    def _watched(self) -> list[Span]:
        gaps = self._digests.pieces.gaps
        return [gap for start, stop, _ in self.valid for gap in gaps((start, stop))]

    def _stop_watching(self, reason: str) -> None:
        """What was watched becomes unrecorded."""
        self._digests.track(self._watched())
        self._attempts, self.reason = 0, reason
        self._close_watch()

    def _close_watch(self) -> None:
        self._epoch = object()
        if self._watch is not None:
            self._watch.close()
            self._watch = None

    def _lose_watch(self, error: DetectorLostError) -> None:
        if self._watched():
            self.invalidate((0, self._image.nbytes))
        self._stop_watching(str(error))

    def release_pages(self) -> None:
        """The owner has died. This takes no lock, and `close` must still follow."""
        if (watch := self._watch) is not None:
            watch.release_pages()

    def close(self) -> None:
        self.generation += 1
        self.valid.clear()
        self._nbytes = 0
        self._digests.close()
        self._close_watch()

    # Backing off

    @property
    def _cooldown(self) -> float:
        return 0.0 if self._backoff is None else self._backoff.cooldown

    def _weight(self, span: Span) -> float:
        """The share of the entry that a call for `span` stands for."""
        return (span[1] - span[0]) / (self._nbytes + total(self.valid.gaps(span)))

    def _cools_down(self, span: Span, mode: str, lookup: bool) -> bool:
        """Whether `span` is to be sent again without a check."""
        backoff = self._backoff
        if backoff is None or not backoff.cooldown or mode == "trust":
            return False
        if mode != "auto" or lookup:  # This caller wants a true answer.
            backoff.cooldown, self.reason = 0.0, "not yet watched"
            return False
        backoff.cooldown = max(backoff.cooldown - self._weight(span), 0.0)
        self.invalidate(span if backoff.cooldown else (0, self._image.nbytes))
        return True

    def _weigh(self, span: Span, changed: int, by_pages: bool) -> None:
        """Note how much a check has saved, and stop checking if that is too little too often."""
        nbytes = span[1] - span[0]
        if 2 * changed <= nbytes:
            if self._backoff is not None and self._backoff.lead:
                self._backoff.note_gain(self._weight(span))
        elif nbytes > (SMALL if by_pages else PIECE):  # One digest does not say how much changed.
            self._backoff = self._backoff or Backoff()
            self._backoff.note_rewrite(self._weight(span))
            if self._cooldown:
                self.invalidate(span)
                self._stop_watching(_REWRITTEN)
