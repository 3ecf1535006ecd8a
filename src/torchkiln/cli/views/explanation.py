"""Showing why a job is slow, stuck or dead."""

from torchkiln.cli.terminal import show, show_json
from torchkiln.cli.views.jobs import command_of
from torchkiln.cluster.explaining import Explanation, explain
from torchkiln.cluster.jobs import find_job
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError
from torchkiln.system.files import write_atomic
from torchkiln.watch.stacks import folded, last_ranks


def show_explanation(project: Project, wanted: str, *, stacks: bool, html: str, json: bool) -> None:
    explanation = explain(project, wanted)
    verdict, status = explanation.verdict, explanation.status
    if html:
        _write_page(project, explanation, html)
    if json:
        facts = {"id": explanation.id, "state": status.state, "exit_code": status.code if status.over else None}
        findings = [finding.as_json() for finding in verdict.findings]
        extra = {"stacks": _stack_facts(explanation)} if stacks else {}
        show_json(facts | {"summary": verdict.summary, "use": verdict.use, "findings": findings} | extra)
    elif not stacks:
        show("\n".join(verdict.lines(explanation.id)))
    elif lines := explanation.stacks:
        show("\n".join(lines))
    else:
        project.reporter.note(f"job {explanation.id} has no stacks: it has run no Python yet, or is not watched")


def _write_page(project: Project, explanation: Explanation, name: str) -> None:
    from torchkiln.cluster.timeline import render_timeline
    from torchkiln.runs.masking import find_secrets

    job = find_job(project, explanation.id.partition("_")[0])[0]
    secrets = find_secrets({}, job.spec.command if job.spec else ())  # the page is made to be passed on
    page = secrets.masked(render_timeline(explanation, secrets.masked(command_of(job))))
    try:
        write_atomic(project.cwd / name, page.encode(errors="replace"))
    except OSError as error:
        raise InputError(f"cannot write {name}: {error.strerror}", "give --html a file that you can write") from error
    project.reporter.note(f"wrote {name}")


def _stack_facts(explanation: Explanation) -> list[dict[str, object]]:
    return [
        {
            **({"task": number} if explanation.noun else {}),
            "ranks": [rank.number for rank in group],
            "frames": [dict(zip(("file", "line", "function"), frame, strict=True)) for frame in group[0].stack],
        }
        for number, case in explanation.cases.items()
        for group in folded(last_ranks(case.tasks, running=case.running))
    ]
