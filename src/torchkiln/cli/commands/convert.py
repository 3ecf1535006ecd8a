"""The commands `convert` and `export`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from torchkiln.cli.command import Trait, command
from torchkiln.cli.terminal import show_json, show_result
from torchkiln.dockerfile.build_args import may_be_secret, parse_build_args
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest, one_of
from torchkiln.system.errors import InputError, UsageError

_SPYTHON = "spython's definitions often behave unlike the Dockerfile, and its `rm -rf /tmp/*` deletes your own files"


@command(
    "dockerfile",
    dockerfile="The Dockerfile, or its folder.",
    output="Where the definition goes (default: stdout).",
    build_arg="NAME=VALUE for an ARG, or NAME to take it from the environment; may be repeated.",
    target="The stage to build.",
    context="The build context. The default is the folder that has the files which it copies.",
    engine="torchkiln or spython.",
    offline="Do not ask the registry for the base image's WORKDIR, USER and variables.",
)
def convert(
    project: Project,
    dockerfile: str,
    output: str = "",
    build_arg: Sequence[str] = (),
    target: str = "",
    context: str = "",
    engine: str = "torchkiln",
    offline: bool = False,
    json: bool = False,
    dry_run: bool = False,
) -> None:
    """Turn a Dockerfile into an Apptainer definition that behaves the same.

    torchkiln convert Dockerfile --output image.def
    """
    from torchkiln.dockerfile import convert as engines
    from torchkiln.system.files import write_atomic

    path = project.cwd / dockerfile
    path = path / "Dockerfile" if path.is_dir() else path
    if output and (project.cwd / output).resolve() == path.resolve():
        raise InputError(f"--output would overwrite {dockerfile}", "name another file, such as image.def")
    if one_of("--engine", engine, engines.ENGINES) == "spython":
        if build_arg or target:
            raise UsageError("spython takes neither --build-arg nor --target", "leave out --engine")
        with redirect_stdout(sys.stderr):
            definition, warnings = engines.convert_with_spython(project, path), [_SPYTHON]
    else:
        converted = engines.convert_file(
            project,
            path,
            engines.unresolved if offline else partial(engines.look_up, project),
            build_args=parse_build_args(build_arg),
            target=target,
            context=project.cwd / context if context else None,
        )
        definition, warnings = converted.definition, list(converted.warnings)
        warnings += [f"{converted.doubt}; --context chooses"] if converted.doubt else []
        for variable in converted.secrets:
            project.reporter.note(f"a value that may be secret is left out; export {variable} for `apptainer build`")
        if converted.sources:
            project.reporter.note(
                f"run `apptainer build` in the context folder: {project.label(converted.context.folder)}"
            )
    for warning in warnings:
        project.reporter.warn(warning)
    if output:
        if not dry_run:
            write_atomic(project.cwd / output, definition)
        project.reporter.note(f"{'would write' if dry_run else 'wrote'} {output}")
    if json:
        show_json({"definition": definition, "warnings": warnings, "path": output or None})
    elif not output:
        sys.stdout.write(definition)


@command(
    traits=Trait.MAY_START_A_PROJECT,
    output="The folder to write (default: out/export/F).",
    base="The registry image that the recipe starts from: one like Debian or Ubuntu.",
    build_arg="NAME=VALUE for the definition, such as a mirror's address; may be repeated.",
    locked="Refuse a stale lock instead of refreshing it.",
)
def export(
    project: Project,
    request: LockRequest,
    output: str = "",
    base: str = "debian:12-slim",
    build_arg: Sequence[str] = (),
    locked: bool = False,
    json: bool = False,
    dry_run: bool = False,
) -> None:
    """Write a folder from which Docker or Apptainer alone can rebuild the environment.

    torchkiln export --flavor cu121
    """
    from torchkiln.image.outputs.export import export_recipes
    from torchkiln.lock.ensure import ensure_locks, require_fresh
    from torchkiln.system.files import BUILD_FILES, ignore_in_git
    from torchkiln.workflows.lock import plan_locks

    build_args = parse_build_args(build_arg)
    if secrets := [name for name, value in build_args.items() if may_be_secret(name, value)]:
        message = f"--build-arg {secrets[0]} may hold a secret, and an export is made for other people"
        raise InputError(message, "leave it out; give it to `docker build`, or to `torchkiln convert` on the export")
    plans = plan_locks(project, request, frozen=locked)
    if output and len(plans) > 1:
        raise UsageError("--output takes one flavor at a time", "run the command once for each")

    def folder_of(name: str) -> Path:
        return project.cwd / output if output else project.settings.out_dir / "export" / name

    reports = []
    for plan in plans:
        if locked:
            require_fresh(project, plan)
        if not dry_run:
            if not output:
                ignore_in_git(project.settings.out_dir, BUILD_FILES)
            [(plan, lock)] = ensure_locks(project, [plan], frozen=locked)
            export_recipes(project, plan.name, lock, folder_of(plan.name), base, build_args)
        reports.append({"name": plan.name, "path": project.label(folder_of(plan.name))})
    verb = "would write" if dry_run else "wrote"
    lines = [f"{verb} {each['path']}; its README.md says how to build it" for each in reports]
    show_result(json, {"exports": reports}, "\n".join(lines))
