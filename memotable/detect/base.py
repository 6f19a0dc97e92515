"""The interface of all detectors."""

from collections.abc import Sequence
from typing import Protocol

from memotable.host import Span


class DetectorLostError(Exception):
    """A detector may have missed a write, or cannot start. The message says why, for reports."""


class Detector(Protocol):
    """Says which byte ranges of an image have changed since they were sent.

    The caller serializes all calls, and keeps the host array alive during `track` and `changed`.
    """

    __slots__ = ()

    def track(self, spans: list[Span]) -> list[Span]:
        """Start to track ranges that are about to be sent.

        Returns the pieces of those ranges whose digests the caller must pass to `record`.
        """

    def record(self, pieces: Sequence[Span], digests: list[bytes]) -> None:
        """Store the digests of what was sent for these pieces."""

    def changed(self, span: Span) -> list[Span]:
        """Ranges that cover each change to the tracked part of `span`. They may reach beyond it.

        A change is reported once, and its range is then untracked until the next `track`.
        """

    def close(self) -> None: ...
