"""Run only in a guest of `make test-kernels`, which says what its kernel should allow."""

import os

import pytest
from changing import methods, paged, settle
from support import MiB


@pytest.mark.skipif("EXPECTED_DETECTOR" not in os.environ, reason="only in a guest")
def test_the_guest_uses_the_detector_that_its_kernel_allows(table):
    settle(table, x := paged(4 * MiB))
    assert (methods(table), x in table) == ([os.environ["EXPECTED_DETECTOR"]], True)
