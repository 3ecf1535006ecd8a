"""From a request to locked, built and checked images."""

import os
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torchkiln.cluster import compatibility
from torchkiln.cluster.allocation import ResourceRequest, allocate, as_arguments
from torchkiln.dockerfile.build_args import masked, may_be_secret, parse_build_args
from torchkiln.image import store
from torchkiln.image.base.builtin import base_files
from torchkiln.image.base.choice import BUILTIN, choice_file, choose_base
from torchkiln.image.base.custom import Base, find_base
from torchkiln.image.compile import host
from torchkiln.image.history import earlier_bytes
from torchkiln.image.manifest import ProjectRecord
from torchkiln.image.outputs.image import Image
from torchkiln.image.packages.pip_hint import pip_hint_files
from torchkiln.image.packages.shipped import shipped_files
from torchkiln.image.plan import BuildPlan, compressor_of
from torchkiln.image.project.copy import included_project
from torchkiln.image.project.install import installed_files, packages_to_install
from torchkiln.lock.ensure import amend_lock, ensure_locks, require_fresh
from torchkiln.lock.model import BaseChoice, Lock
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.store import read_lock, with_fields
from torchkiln.project.model import Project
from torchkiln.project.request import BuildRequest, LockRequest, one_of
from torchkiln.project.settings import COMPRESSIONS
from torchkiln.project.sites import Site
from torchkiln.results.check import Check, check_image
from torchkiln.results.store import mark_results_folder
from torchkiln.runtime.binds import asked_mounts, without_missing_binds
from torchkiln.spec.inferred.code import Code, Import
from torchkiln.spec.model import Spec
from torchkiln.spec.readers.package_metadata import require_known_versions
from torchkiln.system.errors import UsageError
from torchkiln.system.files import BUILD_FILES, ignore_in_git
from torchkiln.workflows.gpu_targets import asked_targets, choose_targets
from torchkiln.workflows.lock import plan_locks
from torchkiln.workflows.readiness import Readiness, find_needs, judge_readiness
from torchkiln.workflows.wrap import update_wrappers

_MOST_EARLIER_BYTES = 10**10
_BUILD_JOB = ResourceRequest(seconds=1800)


@dataclass(frozen=True)
class BuildResult:
    plan: BuildPlan
    image: Image
    check: Check
    reused: bool
    seconds: float
    missing_imports: Sequence[Import]
    readiness: Readiness


@dataclass(frozen=True, kw_only=True)
class Builds:
    """A request, resolved into all that its builds are made from."""

    project: Project
    request: BuildRequest
    place: compatibility.Placement
    output: type[Image]
    compress: str
    build_args: dict[str, str]
    frozen: bool
    """If this is set, the locks are used as they are."""
    as_a_job: str
    """This command does the same builds in a Slurm job."""
    lock_plans: Sequence[LockPlan] = ()
    bases: Mapping[str, BaseChoice | None] = field(default_factory=dict)
    """This has the base of each lock's image, by the lock's name. The built-in one is None."""


def plan_builds(project: Project, request: BuildRequest, program: str = "torchkiln") -> Builds:
    """Resolve a request and plan its locks. `program` is how the user called us, and is repeated in advice."""
    place = compatibility.find_placement(project, request.lock.site, request.lock.gpu_type, request.lock.platform)
    build_args = parse_build_args(request.build_arg)
    # sbatch passes the environment on, so a secret needs no place on the job's command line.
    shown = replace(request, build_arg=[n if may_be_secret(n, v) else f"{n}={v}" for n, v in build_args.items()])
    builds = Builds(
        project=project,
        request=request,
        place=place,
        output=store.OUTPUTS[one_of("--format", request.format or place.site.format, list(store.OUTPUTS))],
        compress=one_of("--compress", request.compress or project.settings.compress, COMPRESSIONS),
        build_args=build_args,
        frozen=request.locked or request.offline,
        as_a_job=_as_a_job(place.site, [program, "build", *_flags_of(request.lock), *_flags_of(shown)]),
    )
    if request.lock.upgrade and builds.frozen:
        raise UsageError("--upgrade does not go with --locked or --offline", "leave one out")
    if request.base not in ("", BUILTIN) and not builds.output.has_base:
        raise UsageError("a plain environment has no base", "leave out --base or --format env")
    plans = plan_locks(project, request.lock, frozen=builds.frozen, place=place)
    bases = {plan.name: _base_of(builds, plan) for plan in plans}
    plans = [replace(p, spec=p.spec and replace(p.spec, on_custom_base=bool(bases[p.name]))) for p in plans]
    return replace(builds, lock_plans=plans, bases=bases)


def check_plans(builds: Builds) -> None:
    """Refuse whatever can be known to fail, before any work starts."""
    project, site = builds.project, builds.place.site
    list(asked_mounts(without_missing_binds(project)))  # which refuses a wrong --bind
    for plan in [plan for plan in builds.lock_plans if plan.flavor.vendor != "cpu"] or builds.lock_plans:
        asked_targets(builds.request.gpu_arch, plan.flavor.variants[0])
    if not (site.heavy_work_on_login or "SLURM_JOB_ID" in os.environ):
        advice = f"If this is one, build in a job:\n  {builds.as_a_job}"
        project.reporter.warn(f"{site.title} forbids heavy work on login nodes. {advice}")
    if builds.output.kind != "docker":  # which is built for elsewhere
        _check_site(builds, compatibility.format_problems(site, builds.output, builds.compress))
    for plan in builds.lock_plans:
        _check_site(builds, compatibility.platform_problems(site, plan.flavor.platform, plan.flavor.name))
        _check_site(builds, compatibility.flavor_problems(builds.place, plan.flavor))
        if plan.existing and not plan.stale_reason:
            _check_torch(builds, plan.existing)
        store.refuse_foreign_file(project, store.current_path(project, plan.name, builds.output.kind))
        require_known_versions(project, plan.spec)
        if builds.frozen:
            require_fresh(project, plan)


def describe_build(builds: Builds, plan: LockPlan) -> dict[str, str | list[str]]:
    """Return the steps that `run_builds` would take for one lock."""
    label = builds.project.label
    path = label(store.current_path(builds.project, plan.name, builds.output.kind))
    steps = ["copy the starter"] if plan.needs_starter else []
    if plan.stale_reason or not plan.existing:
        steps += [f"lock {label(plan.folder)} ({plan.stale_reason})", f"build {path}"]
    elif builds.bases[plan.name] or builds.output.kind == "docker" or plan.flavor.platform.suffix:
        # Only a registry, the daemon or a solver could say more.
        steps.append(f"build {path}")
    else:
        stored = _plan(builds, plan, _with_gpu_arch(builds, plan.existing), None).path
        steps.append(f"{'reuse' if builds.output.open(stored).is_whole else 'build'} {label(stored)} as {path}")
    return {"name": plan.name, "path": path, "steps": steps}


def run_builds(builds: Builds) -> Iterator[BuildResult]:
    """Lock, build and check each image in turn, and yield its result."""
    project, start = builds.project, time.monotonic()
    builds.output.check_host(None)
    for lock_plan, lock in ensure_locks(project, builds.lock_plans, frozen=builds.frozen):
        if lock_plan.name not in builds.bases:  # `auto` has taken another flavor
            store.refuse_foreign_file(project, store.current_path(project, lock_plan.name, builds.output.kind))
        choice = builds.bases[lock_plan.name] if lock_plan.name in builds.bases else _base_of(builds, lock_plan)
        if lock_plan.stale_reason:
            _check_torch(builds, lock)
        if (chosen := _with_gpu_arch(builds, lock)) is not lock:
            lock = amend_lock(project, lock_plan, lock, gpu_arch=chosen.record.gpu_arch)
        base = None
        if choice:
            for_lock = project.for_platform(lock.platform)
            base = find_base(for_lock, choice.base, lock.record.bases, builds.build_args, frozen=builds.frozen)
            if not builds.frozen:
                lock = amend_lock(project, lock_plan, lock, bases=lock.record.bases | base.digests)
        fields = _base_fields(builds, lock, choice)
        lock = with_fields(lock, **fields) if fields else lock
        with project.cache.shared_lock():  # until it is current, `clean` would take the new build for an old one
            result = _build(builds, _plan(builds, lock_plan, lock, base), start)
        if result.check.status != "failed" and not builds.frozen:  # only a base that works is recorded
            amend_lock(project, lock_plan, read_lock(lock_plan.folder, lock.label), **fields)
            choice_file(result.image.path).unlink(missing_ok=True)
        yield result
        start = time.monotonic()


def _base_of(builds: Builds, plan: LockPlan) -> BaseChoice | None:
    if not builds.output.has_base:
        return None
    current = store.current_path(builds.project, plan.name, builds.output.kind)
    return choose_base(builds.project, plan.existing, builds.output, current, builds.request.base, builds.build_args)


def _base_fields(builds: Builds, lock: Lock, choice: BaseChoice | None) -> dict[str, object]:
    """Return what must change in the lock to record the base. The setting's is left out, so that it ends with that."""
    is_the_setting = choice and choice.base.removeprefix("./") == builds.project.settings.base.removeprefix("./")
    recorded = None if is_the_setting else choice
    if builds.frozen or not builds.output.has_base or recorded == lock.record.base:
        return {}
    return {"base": recorded, "format": 3}


def _with_gpu_arch(builds: Builds, lock: Lock) -> Lock:
    """Return the lock with --gpu-arch recorded in it."""
    if builds.frozen or not (builds.request.gpu_arch and lock.sources) or lock.variant.vendor == "cpu":
        return lock
    targets = asked_targets(builds.request.gpu_arch, lock.variant)
    return lock if targets == lock.record.gpu_arch else with_fields(lock, gpu_arch=targets)


def _plan(builds: Builds, lock_plan: LockPlan, lock: Lock, base: Base | None) -> BuildPlan:
    settings = builds.project.settings
    plan = BuildPlan(
        name=lock_plan.name,
        lock=lock,
        output=builds.output,
        out_dir=settings.out_dir,
        compress=builds.compress,
        compressor=compressor_of(builds.project, builds.compress, offline=builds.request.offline),
        compiler=settings.compiler,
        base=base,
        shipped=shipped_files() | pip_hint_files(lock),
    )
    if plan.builtin_base:
        system = base_files(builds.project, lock.platform, offline=builds.request.offline)
        plan = replace(plan, shipped=plan.shipped | system)
    plan = _with_project(builds, plan, lock_plan.spec)
    plan = _with_source_builds(builds, plan) if lock.sources else plan
    if builds.request.gpu_arch and not plan.gpu_arch and lock.variant.vendor != "cpu":
        builds.project.reporter.note("--gpu-arch changes nothing, since no package has GPU code to compile")
    return plan


def _with_project(builds: Builds, plan: BuildPlan, spec: Spec | None) -> BuildPlan:
    packages = packages_to_install(builds.project, spec, plan.lock)
    if builds.request.include_project:
        record, code = included_project(builds.project, packages)
    elif packages:
        record, code = ProjectRecord(packages=packages), {}
    else:
        return plan
    return replace(plan, project=record, shipped=plan.shipped | installed_files(record, plan.lock) | code)


def _with_source_builds(builds: Builds, plan: BuildPlan) -> BuildPlan:
    from torchkiln.lock.builds.solver import builds_of  # slow to import

    project, lock = builds.project.for_platform(plan.lock.platform), plan.lock
    tools, own = builds_of(project, lock, offline=builds.request.offline), project.settings.build_env
    if plan.is_cross:
        host.refuse_cross_compiling(lock, tools)
    ignored = [name for name in host.ignored_variables(os.environ) if name not in own]
    if ignored and any(build.compilers for build in tools.values()):
        project.reporter.note(f"the locked compilers are used, without your {', '.join(ignored)}; [build_env] sets any")
    has_cuda = any(build.cuda != "no" for build in tools.values())
    variables = host.switches(os.environ) | dict(own)
    return replace(
        plan,
        builds=tools,
        build_variables={name: masked(name, value) for name, value in variables.items()},
        build_secrets={name: value for name, value in variables.items() if may_be_secret(name, value)},
        site_compiler=host.find_site_compiler(lock, tools),
        gpu_arch=choose_targets(project, lock, builds.request.gpu_arch, builds.place) if has_cuda else (),
        as_a_job=builds.as_a_job,
    )


def _build(builds: Builds, plan: BuildPlan, start: float) -> BuildResult:
    project, offline = builds.project, builds.request.offline
    reused = plan.output.open(plan.path).is_whole
    if not reused:
        from torchkiln.image.assemble import build_image  # slow to import

        project.reporter.note(f"building {plan.name}: {plan.lock.describe()}")
        ignore_in_git(plan.out_dir, BUILD_FILES)
        build_image(project, plan, offline=offline)
    image, code, check, readiness = plan.output.open(plan.path), Code(project), Check(), Readiness()
    if not builds.request.no_check:
        needs = find_needs(code, plan.project.packages if plan.project else ())
        check = check_image(project, builds.place.site, image, needs.for_the_check, offline=offline)
        name = project.label(plan.path) if check.status == "failed" else store.reference(plan.name, image.kind)
        readiness = judge_readiness(project, needs, check, plan.lock, name)
    if check.status != "failed":
        image = store.make_current(project, image)
        mark_results_folder(project)
        update_wrappers(project, image)
        if (size := earlier_bytes(plan.out_dir)) > _MOST_EARLIER_BYTES:
            where = project.label(plan.out_dir / "builds")
            project.reporter.note(f"earlier builds take {size / 1e9:.0f} GB in {where}; `torchkiln clean` removes them")
    missing = code.third_party_imports(image.manifest.modules) if image.manifest and image.manifest.modules else []
    return BuildResult(plan, image, check, reused, time.monotonic() - start, missing, readiness)


def _check_torch(builds: Builds, lock: Lock) -> None:
    _check_site(builds, compatibility.torch_problems(builds.place, lock.variant, lock.torch_release))


def _check_site(builds: Builds, problems: Iterable[compatibility.Problem]) -> None:
    """Refuse a named site's problems, and note those of a detected one, where the image need not run."""
    found = [] if builds.request.no_check else list(problems)
    if builds.request.lock.site or builds.project.settings.site:
        compatibility.refuse(found)
    for problem in found:
        builds.project.reporter.note(f"not for this site: {problem.message}; {problem.fix}")


def _flags_of(request: LockRequest | BuildRequest) -> Iterator[str]:
    """Yield the words that ask for the request's own fields on a command line."""
    for name, value in vars(request).items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            yield flag
        elif value and isinstance(value, Sequence):
            yield from (word for each in ([value] if isinstance(value, str) else value) for word in (flag, each))


def _as_a_job(site: Site, command: Sequence[str]) -> str:
    options = dict(allocate(site, _BUILD_JOB, wants_gpu=False, interactive=True).options)
    if partition := site.cpu_partition or site.interactive_partition or site.partition:
        options["--partition"] = partition
    if site.gpu_request != "none" and not {"--mem", "--cpus-per-task"} & set(site.rejects):
        options |= {"--cpus-per-task": "4", "--mem": "16G"}
    steps = " && ".join([*(f"module load {shlex.quote(name)}" for name in site.modules), shlex.join(command)])
    return shlex.join(["sbatch", *as_arguments(options.items()), "--wrap", steps])
