"""What the checks need from pytest that it has no public name for."""

import sys
from typing import Any

import pytest
from _pytest.logging import caplog_records_key
from _pytest.runner import runtestprotocol


def run_and_then_log(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Run a test as pytest does, but hold its reports back until its teardown has ended."""
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in runtestprotocol(item, log=False, nextitem=nextitem):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def has_other_runner(config: pytest.Config, ours: object) -> bool:
    """Whether another plugin may run tests by itself, as those that repeat failed tests do."""
    return any(
        not (
            each.wrapper or each.hookwrapper or each.plugin is ours or each.plugin_name == "runner"
        )
        for each in config.hook.pytest_runtest_protocol.get_hookimpls()
    )


def instance_of(item: pytest.Item) -> object:
    """The test's `self`, if pytest still has it. `item.instance` would make a new one."""
    return vars(item).get("_instance")


def drop_last_failure() -> None:
    """pytest keeps a failed test's traceback, and so its variables, until the next test's call."""
    for name in "last_type", "last_value", "last_traceback", "last_exc":
        vars(sys).pop(name, None)


def drop_test_values(item: pytest.Item, fixtures: list[str]) -> None:
    """Drop these fixtures' values and the log records, as pytest does just after the teardown."""
    values: dict[str, Any] = getattr(item, "funcargs", None) or {}
    values.update(dict.fromkeys(values.keys() & fixtures))
    for records in item.stash.get(caplog_records_key, {}).values():
        records.clear()
