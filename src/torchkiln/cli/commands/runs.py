"""The commands `runs`, `replay` and `archive`."""

from collections.abc import Sequence

from torchkiln.cli.command import command
from torchkiln.project.model import Project
from torchkiln.project.request import ReplayRequest
from torchkiln.system.errors import UsageError


@command("id", id="A run's id or its start, a job's id, or a file that the run wrote. Two are compared.")
def runs(project: Project, id: Sequence[str] = (), json: bool = False) -> None:
    """List the recorded runs, show one, find the one that wrote a file, or compare two.

    torchkiln runs
    torchkiln runs checkpoints/best.pt
    torchkiln runs 4711 4712
    """
    if len(id) > 2:
        raise UsageError("runs shows one run, or compares two", f"as in: torchkiln runs {id[0]} {id[1]}")
    if not id:
        from torchkiln.cli.views.run_list import show_all_runs

        show_all_runs(project, json=json)
        return
    from torchkiln.cli.views.runs import show_differences, show_runs

    if len(id) == 1:
        show_runs(project, id[0], json=json)
    else:
        show_differences(project, id[0], id[1], json=json)


@command("id", id="A run, as `runs` takes it; or an archive; or the folder of a replay, to compare it again.")
def replay(project: Project, id: str, request: ReplayRequest, json: bool = False, dry_run: bool = False) -> int:
    """Run a recorded run again with its code and its image, and compare the outputs.

    torchkiln replay checkpoints/best.pt
    torchkiln replay 4711 --submit --rtol 1e-5
    torchkiln replay --trust paper.tar
    """
    from torchkiln.cli.views.replay import replay_and_report

    return replay_and_report(project, id, request, json=json, dry_run=dry_run)


@command(
    "id",
    id="A run, as `runs` takes it; may be repeated.",
    output="The tar file to write.",
    with_inputs="Add the runs' inputs and data sets.",
)
def archive(
    project: Project,
    id: Sequence[str] = (),
    output: str = "",
    with_inputs: bool = False,
    json: bool = False,
    dry_run: bool = False,
) -> None:
    """Write runs into one file that a reviewer can replay with no network.

    torchkiln archive 4711 4712 --output paper.tar
    """
    from rich import filesize

    from torchkiln.cli.terminal import show_result
    from torchkiln.workflows.archive import archive_runs

    if not (id and output):
        raise UsageError("archive needs runs and --output", "as in: torchkiln archive 4711 --output paper.tar")
    made = archive_runs(project, id, output, with_inputs=with_inputs, dry_run=dry_run)
    said = f"{'would write' if dry_run else 'wrote'} {made.path} with {len(made.runs)} run(s)"
    show_result(
        json, vars(made), said + (f": {filesize.decimal(made.bytes)}, sha256 {made.sha256}" if made.bytes else "")
    )
