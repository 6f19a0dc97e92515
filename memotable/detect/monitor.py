"""Which ranges of an entry are valid, and the choice of the cheapest sound detector for each.

A hit calls `quick_check`. If that fails, `check` says which ranges must be sent, and
`begin_upload` and `commit` go around their upload. `mode` is always the value of `validate`.

A valid range is in one of three states, and `check` moves it down this list where it can:

    unrecorded   A piece of the DigestDetector with no digest yet. A check hashes the device's copy.
    digested     A piece with a digest. Under "auto", a check also starts to watch it.
    watched      Not a piece: the WatchDetector reports its writes.
"""

import ctypes
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from xxhash import xxh3_128_digest as digest

from memotable.cuda.driver import Driver
from memotable.detect import reasons
from memotable.detect.backoff import Backoff
from memotable.detect.base import DetectorLostError
from memotable.detect.digest import MAX_PIECE_BYTES, DigestDetector, should_split
from memotable.detect.watch import Scans, WatchDetector, why_only_digests
from memotable.host import Span
from memotable.host.image import CopyPlan, Image
from memotable.host.mappings import backing
from memotable.host.memory import PAGE, merge, subtract
from memotable.host.packing import digest_pieces, pack
from memotable.host.ranges import RangeSet, clip, round_out, total
from memotable.sizes import KiB, MiB

# A smaller range is not watched, since hashing it is as quick as asking the kernel.
MIN_WATCH_BYTES = 128 * KiB
# Arming or hashing would slow a smaller first upload by much, so they wait for its first check.
MIN_EAGER_WATCH_BYTES, _MIN_EAGER_HASH_BYTES = 4 * MiB, 16 * MiB

_METHOD_BY_REASON = {reasons.TRUSTED: "trust", reasons.REWRITTEN: "none"}

# Slicing this is three times as quick as `bytes_at`. As there, never store the result.
_piece_at = (ctypes.c_char * MAX_PIECE_BYTES).from_address

ReadBack: TypeAlias = Callable[[list[Span]], list[bytes]]  # Hashes the device's copy of pieces.


class HitCheck:
    """What a hit must compare to show that a range is current: some digests, and a page scan.

    The caller keeps one between hits. `Monitor.quick_check` fills it in when it is out of date.
    """

    __slots__ = ("epoch", "hashed", "mode", "pieces", "scans", "span", "watched")

    mode: str
    pieces: list[tuple[int, int, bytes]]  # The start, the stop and the expected digest.
    hashed: int  # Bytes for the statistics, which leave out a watched range's two end pages.
    watched: Span  # This range is current if `scans` find no written page.
    scans: Scans | None

    def __init__(self, span: Span) -> None:
        self.span = span
        self.epoch: object = None  # The other fields are valid while the monitor has this epoch.


def _clip_all(spans: list[Span], bounds: Span) -> list[Span]:
    return [part for span in spans if (part := clip(span, bounds))[0] < part[1]]


def _should_try_watch(attempt: int) -> bool:
    """A refused watch is usually refused again, so only attempts 1, 2, 4, 8... really try."""
    return attempt.bit_count() == 1


class Monitor:
    """Tracks which ranges of one entry still match the host.

    A monitor holds no reference to the array. The entry's lock serializes its calls.
    """

    __slots__ = (
        "_backoff",
        "_bounds",
        "_can_split_mapping",
        "_digests",
        "_driver",
        "_epoch",
        "_image",
        "_just_armed",
        "_may_shrink",
        "_valid_bytes",
        "_watch",
        "_watch_attempts",
        "generation",
        "hashed",
        "reason",
        "valid",
    )

    def __init__(self, driver: Driver, image: Image, bounds: Span, can_split_mapping: bool) -> None:
        self._driver = driver
        self._image = image
        self._bounds = bounds  # The owner's addresses, which one watch covers.
        # A watch splits the mapping that it lies in, and `mmap.resize` then fails.
        self._can_split_mapping = can_split_mapping
        self._may_shrink: bool | None = None  # None until `_readable` needs to know.
        self._digests = DigestDetector(image)
        self._watch: WatchDetector | None = None
        self._just_armed: Span | None = (
            None  # `check` has re-armed this, so `begin_upload` need not.
        )
        self._watch_attempts = 0  # How often a watch was wanted, whether or not it was tried.
        self._backoff: Backoff | None = None
        self._epoch = (
            object()
        )  # Replaced when ranges or detectors change, to expire each `HitCheck`.
        self.valid = RangeSet()  # The device held the host's values here at the last check.
        self._valid_bytes = 0
        self.generation = 0  # Goes up whenever a valid range is invalidated.
        self.hashed = 0  # Bytes hashed since the table last moved this to its statistics.
        self.reason = reasons.TOO_SMALL

    @property
    def method(self) -> str:
        if self._watch is not None:
            return "watch"
        return _METHOD_BY_REASON.get(self.reason, "digest")

    def hashes(self, mode: str) -> bool:
        """Whether checks hash their whole range, with no watch in use or to be expected."""
        refused = self._watch is None and (self._watch_attempts > 0 or mode != "auto")
        return bool(self.valid) and mode != "trust" and (refused or mode == "digest")

    # Checking

    def quick_check(self, hit_check: HitCheck, mode: str) -> bool:
        """Quickly confirm that a range is current. False means only that `check` must decide."""
        is_ready = hit_check.epoch is self._epoch and hit_check.mode == mode
        if not (is_ready or self._prepare(hit_check, mode)):
            return False
        if (
            hit_check.hashed >= MIN_WATCH_BYTES and mode == "auto"
        ):  # `check` would want a watch here.
            if _should_try_watch(self._watch_attempts + 1):
                return False
            self._watch_attempts += 1
        self.hashed += hit_check.hashed
        image, watch = self._image, self._watch
        for start, stop, expected in hit_check.pieces:
            if image.plain:
                found = digest(memoryview(_piece_at(image.address + start))[: stop - start])
            else:
                [found] = digest_pieces(image, [(start, stop)])
            if found != expected:
                self.invalidate((start, stop))  # A check need not hash it again.
                return False
        if hit_check.scans is None:
            return True
        return watch is not None and watch.is_clean(hit_check.watched, hit_check.scans)

    def _prepare(self, hit_check: HitCheck, mode: str) -> bool:
        """Fill in `hit_check`. False if `check` would do more than compare, or hash in parallel."""
        span, backoff = hit_check.span, self._backoff
        is_backing_off = backoff and backoff.excess_rewrites
        if mode == "paranoid" or not self.valid.covers(span) or is_backing_off:
            return False
        watch = None if mode == "trust" else self._watch
        if watch is not None and mode != "auto":
            return False
        pieces, nbytes, scans = [], 0, None
        low, high = span  # Outside these bounds, digests cover all of it.
        for start, stop, known in () if mode == "trust" else self._digests.pieces.overlapping(span):
            nbytes += stop - start
            if known is None or nbytes > (
                MAX_PIECE_BYTES if watch is None else MIN_WATCH_BYTES - 1
            ):
                return False
            if should_split(stop - start, span):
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
            scans = watch.scans_for((low, high))
        hit_check.pieces, hit_check.hashed = pieces, nbytes if watch is None else 0
        hit_check.watched, hit_check.scans = (low, high), scans
        hit_check.mode, hit_check.epoch = mode, self._epoch
        return True

    def check(self, span: Span, mode: str, read_back: ReadBack, lookup: bool) -> list[Span]:
        """The ranges of `span` that the device lacks, or that have changed on the host.

        With `lookup` the caller will not upload, so the answer is exact even during a cooldown.
        """
        absent, self._just_armed = self.valid.gaps(span), None
        if absent == [span] or self._skips_check(span, mode, lookup):
            return [span]
        is_watched = self._watch is not None
        if mode != "trust":
            if mode == "digest" and self._watch is not None:
                self._stop_watching(f"validate={mode!r}")
            if self._watch is not None:
                self._check_watched(self.valid.spans(span) if absent else [span])
            self._check_digested(span, mode, read_back)
        missing = self.valid.gaps(span)
        if mode == "auto":
            self._update_backoff(span, total(missing) - total(absent), is_watched)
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
            for gap in pieces.gaps(dirty):  # Pieces have digests, and may never be armed.
                self.invalidate(gap)
        self._just_armed = hull

    def _check_digested(self, span: Span, mode: str, read_back: ReadBack) -> None:
        digests = self._digests
        if not (items := digests.pieces.overlapping(span)):
            return
        for start, stop, _ in {items[0], items[-1]}:
            if (part := self._readable(span, (start, stop))) != (start, stop):
                digests.track([part, *subtract((start, stop), [part])])
                items, self._epoch = digests.pieces.overlapping(span), object()
        # The device's copy is the only record of what was sent from a trusted or pinned array, or
        # from one whose arming or hashing has waited for this check.
        if unrecorded := [(start, stop) for start, stop, known in items if known is None]:
            digests.record(unrecorded, read_back(unrecorded))
            self._set_reason(mode, total(unrecorded))
        pieces = [(start, stop) for start, stop, _ in items]
        nbytes = total(pieces)
        # The watch is armed first, so it sees whatever is written too late for these digests.
        armed = (
            mode == "auto" and nbytes >= MIN_WATCH_BYTES and self._arm(merge(pieces)) is not None
        )
        before = digests.hashed
        for piece in self._move_to_watch(span) if armed else digests.changed(span):
            self.invalidate(piece)
        if (
            self._watch is None or nbytes >= MIN_WATCH_BYTES
        ):  # Leave out a watched range's end pages.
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
            self._may_shrink = not self._can_split_mapping or (kind is not None and kind.file)
        return part if self._may_shrink else piece

    def _move_to_watch(self, span: Span) -> list[Span]:
        """Compare the digests of `span` for the last time, and return the changed pieces.

        The watch must be armed already. Only the ends that it cannot cover keep digests.
        """
        assert self._watch is not None
        digests, changed = self._digests, []
        items, ends = digests.pieces.overlapping(span), []
        for start, stop, expected in items:
            if outside := subtract((start, stop), [self._watch.covered]):
                # Hash one snapshot, or a racing writer could show each digest a different value.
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
        """Note that the device's copy of `span` is out of date, or has gone."""
        self._epoch = object()
        if self.valid.overlapping(span):
            self.generation += 1
            span = self._digests.forget(span)
            self._valid_bytes -= total(self.valid.spans(span))
            self.valid.replace(span)

    # Sending

    def begin_upload(
        self, spans: list[Span], mode: str, fresh: bool, can_read_back: bool
    ) -> CopyPlan:
        """Start to track `spans`, which are about to be sent. `commit` must follow the copy.

        `fresh` means that nothing suggests that the spans will be asked for again. `can_read_back`
        means that a check could read the device's copy without waiting for the user's kernels.

        Pages are armed before the copy, since a write between a copy and a later arming would be
        lost. The entry's lock is held throughout, so no other call sees them clean meanwhile.
        """
        self._epoch = object()
        image, nbytes, is_first = self._image, total(spans), not self.valid
        armed, self._just_armed = self._just_armed, None
        if armed and self._watch is not None and armed[0] <= spans[0][0] < spans[-1][1] <= armed[1]:
            return CopyPlan(image, spans)
        if mode == "trust" or self._cooldown:
            self._set_reason(mode, nbytes)
            self._digests.track(spans)
            return CopyPlan(image, spans)
        can_defer = fresh and is_first and image.plain and can_read_back and mode != "paranoid"
        if self._watch is None:
            self._set_reason(mode, nbytes)
        min_bytes = MIN_EAGER_WATCH_BYTES if fresh and is_first else MIN_WATCH_BYTES
        worth_a_watch = mode == "auto" and nbytes >= min_bytes
        is_watched = self._watch is not None or worth_a_watch
        if is_watched and (inner := self._arm(spans, is_sending=True)) is not None:
            assert self._watch is not None
            ends = [end for span in spans for end in subtract(span, [self._watch.covered])]
            return CopyPlan(image, inner, self._digests.track(ends) if ends else ())
        pieces = self._digests.track(spans)
        # Digests need a staged copy, and the driver is quicker at reading these by itself.
        is_pinned = self.reason == reasons.PINNED
        reads_pinned = fresh and image.plain and is_pinned and mode != "paranoid"
        if nbytes >= MIN_WATCH_BYTES and (
            reads_pinned or (can_defer and nbytes < _MIN_EAGER_HASH_BYTES)
        ):
            return CopyPlan(image, spans)
        self.hashed += nbytes
        return CopyPlan(image, (), pieces)

    def begin_first_upload(
        self, span: Span, mode: str, fresh: bool, can_read_back: bool
    ) -> CopyPlan:
        """As `begin_upload`, for the first range of a plain image. Quicker if that is small."""
        nbytes = span[1] - span[0]
        if mode == "auto" and nbytes < MIN_WATCH_BYTES:
            self.hashed += nbytes
            return CopyPlan(self._image, (), [span])
        return self.begin_upload([span], mode, fresh, can_read_back)

    def commit(self, plan: CopyPlan, digests: list[bytes]) -> None:
        """Mark a plan's ranges valid once its copy is queued. `digests` match `plan.digested`."""
        if self._watch is not None:
            self._watch.finish_pin_searches()
        self._digests.record(plan.digested, digests)
        for span in (*plan.spans, *plan.digested):
            self.valid.add(span)
            self._valid_bytes += span[1] - span[0]

    def adopt(self, span: Span, mode: str) -> None:
        """Mark `span` valid with no copy, on the caller's word that the device has its values."""
        plan = self.begin_upload([span], mode, fresh=False, can_read_back=False)
        self.commit(plan, digest_pieces(self._image, plan.digested))

    def _set_reason(self, mode: str, nbytes: int) -> None:
        """Record why ranges of this size are about to be tracked without a watch."""
        if self._cooldown or self._watch:
            return
        if mode == "trust":
            self.reason = reasons.TRUSTED
        elif nbytes < MIN_WATCH_BYTES:
            if self.reason in (reasons.TRUSTED, reasons.REWRITTEN):
                self.reason = reasons.TOO_SMALL
        elif mode != "auto":
            self.reason = f"validate={mode!r}"
        elif self._driver.pinned_span(self._image.address):
            self.reason = reasons.PINNED
        elif not self._watch_attempts:
            self.reason = reasons.NOT_YET_WATCHED

    # The watch

    def _arm(self, spans: list[Span], is_sending: bool = False) -> list[Span] | None:
        """Watch `spans`, starting a watch if need be. Returns the watched parts, or None."""
        try:
            if self._watch is None:
                self._watch_attempts += 1
                if not _should_try_watch(self._watch_attempts):
                    return None
                self._start_watching()
            assert self._watch is not None
            parts = _clip_all(spans, self._watch.covered)
            self._watch.track(parts, is_sending)
        except DetectorLostError as error:
            attempts = self._watch_attempts
            self._lose_watch(error)
            self._watch_attempts = attempts
            return None
        return parts

    def _start_watching(self) -> None:
        if (cause := why_only_digests(self._driver)) is not None:
            raise DetectorLostError(cause)
        kind = None if self._can_split_mapping else backing(self._bounds)
        if kind is not None and kind.anonymous:
            raise DetectorLostError("a mapping that may be resized")
        self._epoch = object()
        self._watch = WatchDetector(self._image, self._bounds, self._driver)
        self._watch.open()
        self.reason = reasons.PRIVATE_MEMORY

    def _watched_ranges(self) -> list[Span]:
        gaps = self._digests.pieces.gaps
        return [gap for start, stop, _ in self.valid for gap in gaps((start, stop))]

    def _stop_watching(self, reason: str) -> None:
        """Close the watch. The ranges that it tracked become unrecorded."""
        self._digests.track(self._watched_ranges())
        self._watch_attempts, self.reason = 0, reason
        self._close_watch()

    def _close_watch(self) -> None:
        self._epoch = object()
        if self._watch is not None:
            self._watch.close()
            self._watch = None

    def _lose_watch(self, error: DetectorLostError) -> None:
        if self._watched_ranges():
            self.invalidate((0, self._image.nbytes))
        self._stop_watching(str(error))

    def release_pages(self) -> None:
        """Unregister the pages of an owner that has died. Takes no lock; `close` must follow."""
        if (watch := self._watch) is not None:
            watch.release_pages()

    def close(self) -> None:
        self.generation += 1
        self.valid.clear()
        self._valid_bytes = 0
        self._digests.close()
        self._close_watch()

    # Backing off

    @property
    def _cooldown(self) -> float:
        return 0.0 if self._backoff is None else self._backoff.cooldown

    def _passes_for(self, span: Span) -> float:
        """The fraction of a pass over the entry that a call for `span` counts as."""
        return (span[1] - span[0]) / (self._valid_bytes + total(self.valid.gaps(span)))

    def _skips_check(self, span: Span, mode: str, lookup: bool) -> bool:
        """Whether a cooldown sends `span` again unchecked. If so, the cooldown advances."""
        backoff = self._backoff
        if backoff is None or not backoff.cooldown or mode == "trust":
            return False
        if mode != "auto" or lookup:  # This caller needs an exact answer.
            backoff.cooldown, self.reason = 0.0, reasons.NOT_YET_WATCHED
            return False
        backoff.cooldown = max(backoff.cooldown - self._passes_for(span), 0.0)
        self.invalidate(span if backoff.cooldown else (0, self._image.nbytes))
        return True

    def _update_backoff(self, span: Span, changed: int, is_watched: bool) -> None:
        """Note how much a check has saved, and stop checking if that is too little too often."""
        nbytes = span[1] - span[0]
        if 2 * changed <= nbytes:
            if self._backoff is not None and self._backoff.excess_rewrites:
                self._backoff.note_gain(self._passes_for(span))
        # A range with only one digest is left out, since that does not say how much changed.
        elif nbytes > (MIN_WATCH_BYTES if is_watched else MAX_PIECE_BYTES):
            self._backoff = self._backoff or Backoff()
            self._backoff.note_rewrite(self._passes_for(span))
            if self._cooldown:
                self.invalidate(span)
                self._stop_watching(reasons.REWRITTEN)
