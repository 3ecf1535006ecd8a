"""Replaying what the user names, and reporting how it came out."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from torchkiln.cli.terminal import show, show_json
from torchkiln.cli.views.jobs import await_job
from torchkiln.cli.views.run_list import printable
from torchkiln.cli.views.runs import facts_of, show_run
from torchkiln.project.model import Project
from torchkiln.project.request import ReplayRequest
from torchkiln.runs.archive.reader import checked_archive, is_archive, unpacked_archive
from torchkiln.runs.sources import InProject, Source
from torchkiln.runs.store import Store
from torchkiln.system.errors import Mismatch
from torchkiln.workflows import replay
from torchkiln.workflows.runs import NoSuchRun, one_run

_MOST_LINES = 50


def replay_and_report(project: Project, word: str, request: ReplayRequest, *, json: bool, dry_run: bool) -> int:
    leniency, path = replay.parse_leniency(request), project.cwd / word
    sources: Sequence[Source]
    if earlier := replay.earlier_replay(project, path):
        return _report([replay.judge(earlier, leniency)], json=json)
    if recorded := _recorded_here(project, word):
        sources = [recorded]
    elif request.trust and not dry_run:
        sources = unpacked_archive(project, path)
    else:
        with checked_archive(project, path) as sources:
            _show_what_would_run(sources, json=json)
        project.reporter.note("the checksums hold, and nothing was run; if you trust its authors, add --trust")
        return 0
    for source in sources:
        replay.require_replayable(source.run, request)
    if dry_run:
        _show_what_would_run(sources, json=json)
        return 0
    wait = partial(await_job, project, quiet=json)
    with project.cache.shared_lock():  # which keeps `clean` from the replay's folder
        # All are made before any is judged, since runs that shared a folder account for each other's files.
        done = [replay.replay(source, request, wait, quiet=json) for source in sources]
        return _report([replay.judge(each, leniency) for each in done], json=json)


def _recorded_here(project: Project, word: str) -> InProject | None:
    """Return the project's run that a word names, or None for what is meant to be an archive, however damaged."""
    if is_archive(project.cwd / word):
        return None
    try:
        run, moved = one_run(project, word)
    except NoSuchRun:
        if ".tar" in Path(word).suffixes:
            return None
        raise
    return InProject(project, Store(project.settings.runs_dir).load(run), moved)


def _show_what_would_run(sources: Sequence[Source], *, json: bool) -> None:
    if json:
        show_json({"runs": [facts_of(source.run) for source in sources]})
    else:
        for source in sources:
            show_run(source.run)


def _report(verdicts: Sequence[replay.Verdict], *, json: bool) -> int:
    same = all(verdict.same for verdict in verdicts)
    if json:
        show_json({"same": same, "runs": list(map(asdict, verdicts))})
    else:
        for verdict in verdicts:
            show("\n".join(map(printable, _lines(verdict))))
    return 0 if same else Mismatch.exit_code


def _lines(verdict: replay.Verdict) -> list[str]:
    lines = []
    plain = [each for each in verdict.outputs if each.state == "same" and not each.remark]
    for each in verdict.outputs:
        if len(plain) <= _MOST_LINES or each.state != "same" or each.remark:
            lines.append(f"{each.state:<9}  {each.path}" + (f" ({each.remark})" if each.remark else ""))
        lines += (f"    {found['name']}: {found['how']}" for found in each.differences[:_MOST_LINES])
        if len(each.differences) > _MOST_LINES:
            lines.append("    and more; --json lists them")
    if verdict.exit_code != verdict.recorded_exit_code:
        codes = [
            "no exit code" if code is None else f"exit code {code}"
            for code in (verdict.exit_code, verdict.recorded_exit_code)
        ]
        lines.append(f"the replay ended with {codes[0]}, and the run with {codes[1]}")
    if verdict.causes:
        lines += ["likely causes:", *(f"  {cause}" for cause in verdict.causes)]
    compared = sum(each.state != "skipped" for each in verdict.outputs)
    if not verdict.same:
        in_doubt = [each.state == "missing" and each.remark for each in verdict.outputs if each.is_a_mismatch]
        is_open = in_doubt and all(in_doubt) and verdict.exit_code == verdict.recorded_exit_code
        how = "is not shown to be the same" if is_open else "came out differently"
        return [*lines, f"run {verdict.id} {how}; the replay is in {verdict.folder}"]
    if not compared:
        return [*lines, f"run {verdict.id} ended as before, but had no outputs to compare; --writes records them"]
    return [*lines, f"run {verdict.id} came out the same in {compared} file(s); the replay is in {verdict.folder}"]
