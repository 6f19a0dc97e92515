"""Following each test through pytest's hooks, and failing the one that leaks.

A test is measured from its first function-scoped fixture to the end of its own teardown. Wider
fixtures are set up before that and torn down after it, except those that it asks for as it runs.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest

from memotable.leaks import runner
from memotable.leaks.meter import Meter
from memotable.leaks.usage import Namespaces
from memotable.sizes import parse_size

_PLUGIN_NAME = "memotable-device-leaks"


def register(config: pytest.Config, flag: str | None, default: str) -> None:
    """Start the checks, once. `flag` is the option's size, or None to check only marked tests."""
    if config.pluginmanager.has_plugin(_PLUGIN_NAME):
        return
    try:
        limit = _parse_limit(default if flag is None else flag, "--device-leaks=SIZE")
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(LeakChecks(limit, checks_all=flag is not None), _PLUGIN_NAME)


def _parse_limit(size: object, what: str) -> int:
    try:
        if not (parsed := parse_size(size)).relative:
            return parsed.of(0)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{what} takes a byte count or a size like '4MiB' or '1.5GB', not {size!r}")


@dataclass
class _Test:
    item: pytest.Item
    limit: int
    fixtures: list[str] = field(default_factory=list)  # The names of those that end with it.
    call: pytest.TestReport | None = None
    is_logged: bool = False  # The call's report has gone out, so it is too late to change.
    has_failed: bool = False
    leak: str | None = None


class LeakChecks:
    def __init__(self, limit: int, checks_all: bool) -> None:
        self._limit, self._checks_all = limit, checks_all
        self._meter = Meter(self._namespaces)
        self._wider_fixtures: dict[pytest.FixtureDef[Any], None] = {}
        self._test: _Test | None = None

    def _is_checked(self, item: pytest.Item) -> bool:
        return self._checks_all or item.get_closest_marker("device_leaks") is not None

    def _limit_of(self, item: pytest.Item) -> int:
        mark = item.get_closest_marker("device_leaks")
        if mark is None or not (mark.args or mark.kwargs):
            return self._limit
        sizes = [*mark.args, *mark.kwargs.values()]
        if len(sizes) > 1 or mark.kwargs.keys() - {"size"}:
            raise ValueError("@pytest.mark.device_leaks takes one size, such as '4MiB'")
        return _parse_limit(sizes[0], "@pytest.mark.device_leaks")

    def _namespaces(self) -> Namespaces:
        fixtures = {f.argname: f.cached_result[0] for f in self._wider_fixtures if f.cached_result}
        instance = None if self._test is None else runner.instance_of(self._test.item)
        return {"<fixture>": fixtures, "<test>": {"self": instance}}

    def _start(self, test: _Test) -> None:
        runner.drop_last_failure()
        self._meter.start(test.limit)

    def _check(self, item: pytest.Item) -> None:
        if (test := self._test) is None or test.item is not item:
            return
        if not test.has_failed and self._meter.has_grown():
            runner.drop_test_values(item, test.fixtures)
            test.leak = self._meter.find_leak()
        self._meter.stop()

    @pytest.hookimpl
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if not self._is_checked(item) or runner.has_other_runner(item.config, self):
            return None
        runner.run_and_then_log(item, nextitem)
        return True

    @pytest.hookimpl
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._meter.stop()
        try:
            self._test = _Test(item, self._limit_of(item)) if self._is_checked(item) else None
        except ValueError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if not isinstance(request.node, pytest.Item):
            self._wider_fixtures[fixturedef] = None
            with self._meter.excusing():
                return (yield)
        if self._test is not None:
            self._test.fixtures.append(fixturedef.argname)
            self._start(self._test)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if self._test is not None:
            self._start(self._test)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        call = self._test and self._test.call
        if not call or not call.passed or hasattr(call, "wasxfail") or item.parent is None:
            return (yield)
        # If wider fixtures end with this test, check before they do: what they free hides a leak.
        item.parent.addfinalizer(partial(self._check, item))
        yield
        self._check(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (test := self._test) is None:
            return report
        test.has_failed |= report.failed
        if report.when == "call":
            test.call, test.is_logged = report, False
        elif report.when == "teardown":
            self._test = None
            self._meter.stop()
            if test.call is not None and test.leak is not None and not test.has_failed:
                blamed = report if test.is_logged else test.call
                blamed.outcome, blamed.longrepr = "failed", test.leak
        return report

    @pytest.hookimpl
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._test is not None and report is self._test.call:
            self._test.is_logged = True
