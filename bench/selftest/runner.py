"""Running the self-test. Each check has a process of its own, so that a crash or a hang is a finding."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass, replace
from typing import Any, Callable, Iterator

from .. import all_reduce, children, devices, facts, probe, surroundings
from . import compiling, packages, training
from .check import Check, Skipped
from .remedies import remedy_for

CHECKS = {check.id: check for check in (*training.CHECKS, *compiling.CHECKS, *packages.CHECKS)}
_COLLECTIVE_REMEDY = (
    "run it again with NCCL_DEBUG=INFO; NCCL_P2P_DISABLE=1 shows whether the link between GPUs is at fault"
)


@dataclass(frozen=True)
class Outcome:
    id: str
    status: str
    """This is passed, failed or skipped."""
    reason: str
    remedy: str = ""
    seconds: float = 0


def run(device: str, seconds: float, show: Callable[[Outcome], object]) -> list[dict[str, Any]]:
    """Run every check that applies, passing each outcome to `show` as it comes. `seconds` limits each one."""
    outcomes, start = [], time.monotonic()
    for each in _outcomes(device, seconds):
        outcome = replace(each, seconds=round(time.monotonic() - start, 1))
        show(outcome)
        outcomes.append(asdict(outcome))
        start = time.monotonic()
    return outcomes


def _outcomes(device: str, seconds: float) -> Iterator[Outcome]:
    told = children.ask("selftest-devices", {"device": device}, seconds)
    if "ended" in told:
        yield Outcome("device", "failed", told["ended"], "torchkiln-doctor names the cause and the fix")
        return
    ids = [each["id"] for each in told["devices"]]
    yield Outcome("device", "passed", ", ".join(f"{each['id']} ({each['name']})" for each in told["devices"]))
    installed = surroundings.packages()
    for check in CHECKS.values():
        if check.package and check.package not in installed:
            continue
        if check.needs_gpu and not ids[0].startswith("cuda"):
            yield Outcome(check.id, "skipped", "it runs only on a GPU", "run the self-test in a GPU job")
        else:
            yield _ask(check, ids[0], seconds)
    yield _collective(ids, seconds)


def _ask(check: Check, device: str, seconds: float) -> Outcome:
    told = children.ask("selftest", {"name": check.id, "device": device}, seconds)
    if "skipped" in told:
        return Outcome(check.id, "skipped", *told["skipped"])
    if told.get("passed") and "ended" not in told:
        return Outcome(check.id, "passed", check.title)
    reason = told.get("ended", "it exited before it had an answer")
    return Outcome(check.id, "failed", reason, remedy_for(reason, check.remedy))


def _collective(ids: list[str], seconds: float) -> Outcome:
    if ids == ["mps"]:
        return Outcome("collective", "skipped", "torch has no collectives on mps")
    ranks = ids * 2 if ids == ["cpu"] else ids
    rows, problems = all_reduce.measure(ranks, 1, seconds)
    if not (rows or problems):
        return Outcome("collective", "skipped", "this torch was built without torch.distributed")
    if problems or not rows[0]["error"] < rows[0]["tolerance"]:
        reason = problems[0] if problems else "the all-reduce gave a wrong sum"
        return Outcome("collective", "failed", reason, remedy_for(reason, _COLLECTIVE_REMEDY))
    return Outcome("collective", "passed", f"an all-reduce between {rows[0]['device']}, by {rows[0]['setting']}")


def find_devices(tell: children.Tell, device: str) -> None:
    """Tell the devices to test, in a child process. A GPU that the job holds must be among them."""
    torch, job = probe.import_torch(tell), facts.job()
    if torch:
        wanted = "cuda" if device == "auto" and job and job["gpus"] else device
        tell("devices", [each.facts() for each in devices.choose(torch, wanted, (), job)])


def run_one(tell: children.Tell, name: str, device: str) -> None:
    """Run one check, in a child process."""
    torch = probe.import_torch(tell)
    if not torch:
        return
    torch.manual_seed(0)
    torch.set_num_threads(min(torch.get_num_threads(), facts.usable_cores()))
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    try:
        CHECKS[name].function(torch, device)
    except Skipped as skipped:
        tell("skipped", list(skipped.args))
    except Exception as error:
        tell("ended", children.root_cause(error))
    else:
        tell("passed", True)
