"""Judging gathered facts. These are pure functions, and the findings' ids are stable."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from . import allocation, environment, gpu, network, packages
from .case import Case, Finding

__all__ = ["Finding", "judge"]

_LEVELS = ("error", "warning", "ok")


def judge(facts: dict[str, Any]) -> list[Finding]:
    """Return the findings, worst first. Within a level, a cause comes before its effects."""
    case = Case(facts)
    if "torch" not in facts:
        found = [packages.import_failure(case), *environment.leaks(case)]
    else:
        found = [each for rules in (gpu, packages, allocation, environment, network) for each in rules.judge(case)]
    if any(finding.id == "device-failed" for finding in found):  # a likelier cause than a broken node
        causes = [replace(finding, level="error") for finding in found if finding.id == "host-libraries"]
        found = causes + [finding for finding in found if finding.id != "host-libraries"]
    return sorted(found, key=lambda finding: _LEVELS.index(finding.level))
