"""Random sequences of calls, checked against a plain model and the emulator's own account."""

import warnings

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from lifetimes import no_daemon, no_gc
from support import sample_size
from table_model import PLACES, RESOURCES, STREAMS, TICKS, VIEWS, Model

import memotable

hosts, flags = st.sampled_from([0, 0, 0, 1, 2, 3]), st.booleans()
streams, places = st.sampled_from(STREAMS), st.sampled_from(PLACES)
rows = st.just((0, TICKS)) | st.tuples(*[st.integers(0, TICKS)] * 2)
requests = {
    "index": hosts,
    "view": st.sampled_from(list(VIEWS)),
    "stream": streams,
    "keep": flags,
    "rows": rows,
    "dtype": st.sampled_from([None, None, None, "i8", "?"]),
}


def step(name, **strategies):
    def run(self, **arguments):
        getattr(self.model, name)(**arguments)

    run.__name__ = name
    return rule(**strategies)(run)


class Machine(RuleBasedStateMachine):
    model = None

    @initialize(
        resource=st.sampled_from([*RESOURCES, "gives way", "gives way"]),
        validate=st.sampled_from(["auto", "digest"]),
        scale=st.sampled_from([1, 64]),
    )
    def start(self, resource, validate, scale):
        self.model = Model(resource, validate, scale)

    @rule(how=st.sampled_from(["asarray", "shared"]), **requests)
    def upload(self, **arguments):
        self.model.request(**arguments)

    request = step("request", how=st.sampled_from(["shared", "buffer", "lookup"]), **requests)
    insert = step("insert", index=hosts, keep=flags)
    spoil = step("spoil", number=st.integers(0, 9), position=st.integers(0, 1399))
    request_and_spoil = step(
        "request_and_spoil",
        how=st.sampled_from(["shared", "buffer", "lookup"]),
        position=st.integers(0, 1399),
        **{name: each for name, each in requests.items() if name != "keep"},
    )
    write = step("write", index=hosts, position=st.integers(0, 1399))
    replace_host = step("replace_host", index=hosts, in_cycle=flags)
    drop_result = step("drop_result", number=st.integers(0, 9), in_cycle=flags)
    discard = step("discard", index=hosts, rows=rows)
    set_limit = step("set_limit", share=st.sampled_from([0.1, 0.3, 1]))
    slow_refresh = step("slow_refresh", index=hosts, stream=streams, rows=rows)
    reclaim = step("reclaim", evict=flags)
    squeeze = step("squeeze")
    crowd = step("crowd")
    lose_and_request = step(
        "lose_and_request", how=st.sampled_from(["asarray", "shared", "lookup"]), **requests
    )
    slow_copy = step("slow_copy", index=hosts, stream=streams, other=streams)
    collect = step("collect")
    move = step("move", place=places)
    destroy = step("destroy", place=places)
    slow_reader = step("slow_reader", index=hosts, stream=streams, other=streams)

    @invariant()
    def agrees(self):
        self.model.check()

    def teardown(self):
        if self.model is not None:
            assert self.model.finish() == 0 or self.model.faults.failed


class FailingMachine(Machine):
    @precondition(lambda self: not self.model.faults.failed)
    @rule(later=st.integers(1, 40))
    def plan_a_failure(self, later):
        faults = self.model.faults
        faults.fail_at, faults.error = faults.calls + later, memotable.BackendError


@pytest.mark.parametrize("machine", [Machine, FailingMachine])
def test_the_table_agrees_with_its_model(machine):
    options = settings(
        max_examples=sample_size(25, 60),
        stateful_step_count=50,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    with no_gc(), no_daemon(), warnings.catch_warnings():
        if machine is FailingMachine:
            warnings.filterwarnings("ignore", "memotable: ", RuntimeWarning)
        run_state_machine_as_test(seed(1)(machine), settings=options)
