"""What every detector promises, whatever the image."""

import numpy as np
import pytest
from changing import paged
from support import MiB

from memotable.detect.digest import DigestDetector
from memotable.detect.watch import WatchDetector
from memotable.host.image import Image
from memotable.host.layout import Layout
from memotable.host.memory import address_range, overlap
from memotable.host.packing import digest_pieces
from memotable.testing import EmulatedBackend


def watch(image, bounds):
    detector = WatchDetector(image, bounds, EmulatedBackend().driver)
    detector.open()
    return detector


DETECTORS = [
    pytest.param(lambda image, bounds: DigestDetector(image), id="digest"),
    pytest.param(watch, id="watch", marks=pytest.mark.watch),
]
IMAGES = {
    "bytes": (slice(None), None),
    "strided": (slice(None, None, 2), None),
    "cast": (slice(None), "f4"),
}


class Subject:
    """A detector over 16 MiB of four-byte elements, of which the middle is tracked."""

    span = 2 * MiB, 14 * MiB

    def __init__(self, make, memory, view, dtype):
        self.view, self.image = view, Image.of(view, Layout.of(view, dtype))
        self.detector = make(self.image, address_range(memory))
        self.track(self.span)

    def track(self, *spans):
        pieces = self.detector.track(list(spans))
        self.detector.record(pieces, digest_pieces(self.image, pieces))

    def write(self, offset):
        self.view[offset // 4] = -self.view[offset // 4] - 1

    def reports(self, offset, span=None):
        changed = self.detector.changed(span or self.span)
        self.track(*changed)
        return any(start <= offset < stop for start, stop in changed)


@pytest.fixture(params=IMAGES.values(), ids=IMAGES)
def subjects(request, make):
    part, dtype = request.param
    memory, made = paged(16 * MiB * (part.step or 1)), []

    def another():
        made.append(Subject(make, memory, memory[part], dtype))
        return made[-1]

    yield another
    for subject in made:
        subject.detector.close()


pytestmark = pytest.mark.parametrize("make", DETECTORS)


def test_reading_is_no_change(subjects):
    subject = subjects()
    subject.view.sum()
    assert subject.detector.changed(subject.span) == []


@pytest.mark.parametrize("offset", [2 * MiB, 5 * MiB + 4, 14 * MiB - 4])
def test_a_write_is_reported_once_and_narrowly(subjects, offset):
    subject = subjects()
    for _ in range(2):
        subject.write(offset)
        [(start, stop)] = subject.detector.changed(subject.span)
        assert start <= offset < stop <= start + 2 * MiB
        assert start % 4 == stop % 4 == 0
        assert subject.detector.changed(subject.span) == []
        subject.track((start, stop))


def test_a_question_about_one_range_does_not_lose_a_change_to_another(subjects):
    subject = subjects()
    subject.write(3 * MiB)
    subject.write(12 * MiB)
    early = subject.detector.changed((2 * MiB, 4 * MiB))
    changed = early + subject.detector.changed(subject.span)
    assert any(start <= 3 * MiB < stop for start, stop in early)
    assert any(start <= 12 * MiB < stop for start, stop in changed)


def test_tracking_a_neighbour_does_not_lose_a_change(subjects):
    subject = subjects()
    subject.write(14 * MiB - 4)
    subject.track((14 * MiB, 15 * MiB))
    assert subject.reports(14 * MiB - 4)


def test_what_was_written_before_it_was_tracked_is_no_change(subjects):
    subject = subjects()
    subject.write(MiB)
    subject.track(span := (MiB // 2, 2 * MiB))
    assert not any(overlap(span, changed) for changed in subject.detector.changed(span))


def test_each_detector_hears_of_each_write_however_far_it_lags(subjects):
    eager, lagging = subjects(), subjects()
    offsets = (2 * MiB + 64 * 1024 * np.random.default_rng(0).permutation(192)[:50]).tolist()
    for offset in offsets:
        eager.write(offset)
        assert eager.reports(offset)
    changed = lagging.detector.changed(lagging.span)
    assert all(any(start <= offset < stop for start, stop in changed) for offset in offsets)


def test_closing_one_detector_leaves_another_at_work(subjects):
    first, second = subjects(), subjects()
    second.write(5 * MiB)
    first.detector.close()
    first.detector.close()
    assert second.reports(5 * MiB)
