"""The commands `init` and `download`, which set things up for later work."""

from collections.abc import Sequence

from torchkiln.cli.command import Trait, command
from torchkiln.cli.terminal import show, show_json, show_result
from torchkiln.project.model import Project
from torchkiln.project.request import checked


@command(
    traits=Trait.MAY_START_A_PROJECT,
    site="A shipped site to select, or the name for the profile that is drafted from sinfo and scontrol.",
)
def init(project: Project, site: str = "", json: bool = False, dry_run: bool = False) -> None:
    """Write a starter spec, and a torchkiln.toml with this cluster's profile. Nothing is overwritten.

    torchkiln init --site explorer
    """
    from torchkiln.cluster import slurm
    from torchkiln.cluster.sinfo import as_toml, draft_profile, with_configuration
    from torchkiln.lock.ensure import copy_starter
    from torchkiln.project.settings import FILE_NAME
    from torchkiln.project.sites import find_site, load_sites
    from torchkiln.spec.discovery import find_spec, starter_place
    from torchkiln.system.files import write_atomic

    name = checked("--site", site.lower(), r"[\w.-]*", "use letters, digits, dots and dashes")
    known = load_sites(project)
    name = name or find_site(project).name
    if name in known and name != "generic" and name not in project.settings.sites:
        settings = f'# This profile is from {known[name].source}. It has not been run there.\nsite = "{name}"\n'
    elif slurm.available() or name not in known:
        profile = with_configuration(draft_profile(slurm.partition_listing()), slurm.configuration())
        settings = as_toml("cluster" if name == "generic" else name, profile)
    else:
        settings = '# There is no Slurm here. On a cluster, `torchkiln init` drafts its profile.\n# flavor = "cu126"\n'
    written = []
    if not find_spec(project, None):
        written.append(project.label(starter_place(project)))
        if not dry_run:
            copy_starter(project)
    if not (project.root / FILE_NAME).exists():
        written.append(FILE_NAME)
        if not dry_run:
            write_atomic(project.root / FILE_NAME, settings)
    else:
        project.reporter.note(f"{FILE_NAME} is left as it is; take what you want from this draft")
    for path in written:
        project.reporter.note(f"{'would write' if dry_run else 'wrote'} {path}")
    show_result(json, {"written": written, "settings": settings}, settings.rstrip())


@command(
    model="A model on the Hugging Face hub, as in distilbert/distilgpt2; may be repeated.",
    dataset="A data set on that hub; may be repeated.",
    revision="A branch, tag or commit.",
    include="Take only the files that match this pattern; may be repeated.",
)
def download(
    project: Project,
    model: Sequence[str] = (),
    dataset: Sequence[str] = (),
    revision: str = "",
    include: Sequence[str] = (),
    json: bool = False,
    dry_run: bool = False,
) -> None:
    """Fetch models and data sets for offline jobs, and lock their commits. With no name, fetch the locked ones.

    torchkiln download --model distilbert/distilgpt2
    torchkiln download
    """
    from torchkiln.workflows.download import download

    listed: dict[str, list[dict[str, str | None]]] = {"models": [], "datasets": []}
    for each in download(project, {"model": model, "dataset": dataset}, revision, include, dry_run=dry_run):
        listed[f"{each.kind}s"].append({"name": each.name, "commit": each.commit, "path": str(each.folder)})
        if not json:
            show(f"{each.name} {'would go' if dry_run else 'is'} in {each.folder}")
    if json:
        show_json(listed)
