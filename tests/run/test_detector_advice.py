"""Naming the detector and the step to a faster one, and deriving a seccomp profile."""

import io
import json

import pytest

from memotable.detect import advice
from memotable.run.commands import main


@pytest.mark.parametrize(
    ("linux", "seccomp", "variable", "step"),
    [
        ("6.8.0-1", 2, "", "allow userfaultfd"),
        ("6.8.0-1", 0, "", "use Linux 6.7"),
        ("6.1.0-1", 2, "", "use Linux 6.7"),
        ("6.8.0-1", 2, "0", "unset MEMOTABLE_WATCH"),
    ],
)
def test_the_step_is_one_that_would_work_here(
    no_watch, monkeypatch, tmp_path, linux, seccomp, variable, step
):
    (status := tmp_path / "status").write_text(f"Name:\tpython\nSeccomp:\t{seccomp}\n")
    monkeypatch.setattr(advice.sys, "platform", "linux")
    monkeypatch.setattr(advice, "_STATUS", status)
    monkeypatch.setattr(advice.platform, "release", lambda: linux)
    monkeypatch.setenv("MEMOTABLE_WATCH", variable)
    assert advice.describe_detector().startswith(f"digests alone; for faster hits, {step}")


@pytest.mark.watch
def test_the_watch_is_named_only_if_the_table_uses_it():
    names = [advice.describe_detector(mode).split(",")[0] for mode in ("auto", "digest", "trust")]
    assert names == ["the write watch", "digests", "none"]


ALLOW, REFUSE = "SCMP_ACT_ALLOW", "SCMP_ACT_ERRNO"
ALLOWING = {"names": ["read", "write"], "action": ALLOW}
REFUSING = {"names": ["swapon", "userfaultfd"], "action": REFUSE, "errnoRet": 1, "args": []}
PROFILES = {
    "by omission": {"defaultAction": REFUSE, "defaultErrnoRet": 1, "syscalls": [ALLOWING]},
    "by a rule": {"defaultAction": REFUSE, "syscalls": [REFUSING, ALLOWING]},
    "only by a rule": {"defaultAction": ALLOW, "syscalls": [REFUSING]},
}


@pytest.fixture
def derive(monkeypatch, capsys):
    def derive(text):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        return main(["seccomp"]), *capsys.readouterr()

    return derive


def outcome(profile, name, flags):
    matching = [
        (rule["action"], rule.get("errnoRet"))
        for rule in profile["syscalls"]
        if name in rule["names"]
        and all(flags & test["value"] == test["valueTwo"] for test in rule.get("args", []))
    ]
    [only] = matching or [(profile["defaultAction"], None)]
    return only


@pytest.mark.parametrize(
    "path", [[], ["seccomp", "linux"], ["seccomp", "linux", "runtimeSpec", "info"]]
)
@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_the_profile_gains_userfaultfd_for_user_mode_and_nothing_else(derive, profile, path):
    document = profile
    for key in path:
        document = {key: document, "other": 1}
    status, out, _ = derive(json.dumps(document))
    new = json.loads(out)
    calls = [(name, flags) for name in ("read", "swapon", "bpf", "userfaultfd") for flags in (0, 1)]
    changed = [c for c in calls if outcome(new, *c) != outcome(profile, *c)]
    assert (status, changed) == (0, [("userfaultfd", 1)])
    assert outcome(new, "userfaultfd", 0o2004001) == (ALLOW, None)
    assert new | {"syscalls": None} == profile | {"syscalls": None}
    assert derive(out) == (0, out, "")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"linux": {"namespaces": []}}',
        '{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"name": "read"}]}',
        json.dumps({"defaultAction": REFUSE, "syscalls": [REFUSING | {"args": [{"index": 1}]}]}),
    ],
)
def test_no_profile_is_made_from_other_input(derive, text):
    status, out, error = derive(text)
    assert (status, out, error.count("\n")) == (2, "", 1)
