"""`memotable seccomp`: the user's own seccomp profile, with userfaultfd allowed."""

import json
import sys
from typing import Any

DESCRIPTION = """\
Read a container's seccomp profile from standard input, and print it with one more call allowed:
userfaultfd with UFFD_USER_MODE_ONLY, which the write watch needs. The input may be a profile, an
OCI config.json or the output of `crictl inspect`. On a Docker host:

  id=$(docker run --detach --rm --entrypoint sleep IMAGE 60)
  sudo cat /run/containerd/io.containerd.runtime.v2.task/moby/$id/config.json |
    docker run --interactive --rm --entrypoint memotable IMAGE seccomp > memotable.json
  docker run --security-opt seccomp=memotable.json --gpus all IMAGE ...

docs/containers.md has the steps for Kubernetes and Podman.
"""

_CALL, _ALLOW, _USER_MODE_ONLY = "userfaultfd", "SCMP_ACT_ALLOW", 1


def seccomp() -> int:
    try:
        profile = allow_userfaultfd(_find_profile(json.load(sys.stdin)))
    except ValueError as error:
        print(f"memotable: cannot use this input: {error}", file=sys.stderr)
        return 2
    print(json.dumps(profile, indent=1))
    return 0


def _find_profile(document: Any) -> dict[str, Any]:
    for key in "info", "runtimeSpec", "linux", "seccomp":
        if isinstance(document, dict) and key in document:
            document = document[key]
    if not isinstance(document, dict) or "defaultAction" not in document:
        raise ValueError("it holds no seccomp profile; see `memotable seccomp --help`")
    return document


def allow_userfaultfd(profile: dict[str, Any]) -> dict[str, Any]:
    """Every other call, and userfaultfd without the flag, is treated as it was."""
    given, rules = profile.get("syscalls") or [], []
    if not isinstance(given, list) or not all(map(_is_rule, given)):
        raise ValueError("each item of its `syscalls` must have `names` and an `action`")
    for rule in given:
        if _CALL not in rule["names"] or rule["action"] == _ALLOW:
            rules.append(rule)
            continue
        if rule.get("args") not in (None, [], _flag_is(0)):
            raise ValueError("it restricts the arguments of userfaultfd, so edit that rule by hand")
        if others := [name for name in rule["names"] if name != _CALL]:
            rules.append(rule | {"names": others})
        rules.append(rule | {"names": [_CALL], "args": _flag_is(0)})
    allowed = {"names": [_CALL], "action": _ALLOW, "args": _flag_is(_USER_MODE_ONLY)}
    if profile["defaultAction"] != _ALLOW and allowed not in rules:
        rules.append(allowed)
    return profile | {"syscalls": rules}


def _is_rule(rule: object) -> bool:
    return isinstance(rule, dict) and isinstance(rule.get("names"), list) and "action" in rule


def _flag_is(value: int) -> list[dict[str, object]]:
    return [{"index": 0, "value": _USER_MODE_ONLY, "valueTwo": value, "op": "SCMP_CMP_MASKED_EQ"}]
