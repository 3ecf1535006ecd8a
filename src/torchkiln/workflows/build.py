"""From a request to locked, built and checked images."""

import os
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torchkiln.cluster import compatibility
from torchkiln.cluster.allocation import ResourceRequest, allocate, as_arguments
from torchkiln.image import store
from torchkiln.image.base.builtin import base_files
from torchkiln.image.base.choice import BUILTIN, as_from_the_root, choose_base, remember_base
from torchkiln.image.base.custom import Base, find_base
from torchkiln.image.compile import host
from torchkiln.image.history import earlier_bytes
from torchkiln.image.manifest import ProjectRecord
from torchkiln.image.outputs.image import Image
from torchkiln.image.plan import BuildPlan, compressor_of
from torchkiln.image.project.copy import included_project
from torchkiln.image.project.install import installed_files, packages_to_install
from torchkiln.lock.ensure import amend_lock, ensure_locks, require_fresh
from torchkiln.lock.model import Lock
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.store import with_fields
from torchkiln.project.model import Project
from torchkiln.project.request import BuildRequest, one_of, parse_assignments
from torchkiln.project.settings import COMPRESSIONS
from torchkiln.project.sites import Site
from torchkiln.results.check import Check, check_image
from torchkiln.results.store import mark_results_folder
from torchkiln.runtime.binds import asked_mounts, without_missing_binds
from torchkiln.runtime.container import container_spec
from torchkiln.spec.imports import Import, third_party_imports
from torchkiln.spec.model import Spec
from torchkiln.spec.own_package import UNKNOWN_VERSION
from torchkiln.system.assets import STARTER
from torchkiln.system.errors import KilnError, UsageError
from torchkiln.system.files import BUILD_FILES, ignore_in_git
from torchkiln.workflows.gpu_targets import asked_targets, choose_targets
from torchkiln.workflows.lock import plan_locks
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


class BuildWorkflow:
    """Making one refuses whatever can be known to fail. `describe` and `run` then follow the same plans."""

    def __init__(
        self, project: Project, request: BuildRequest, command: Sequence[str] = ("torchkiln", "build")
    ) -> None:
        """`command` is how the user asked for this, and is repeated in advice."""
        self.project, self.request, self.frozen = project, request, request.locked or request.offline
        self.place = compatibility.find_placement(
            project, request.lock.site, request.lock.gpu_type, request.lock.platform
        )
        self.output = store.OUTPUTS[one_of("--format", request.format or self.place.site.format, list(store.OUTPUTS))]
        self.compress = one_of("--compress", request.compress or project.settings.compress, COMPRESSIONS)
        if request.lock.upgrade and self.frozen:
            raise UsageError("--upgrade does not go with --locked or --offline", "leave one out")
        if request.base not in ("", BUILTIN) and not self.output.has_base:
            raise UsageError("a plain environment has no base", "leave out --base or --format env")
        self.lock_plans = plan_locks(project, request.lock, frozen=self.frozen)
        self.build_args = parse_assignments("--build-arg", request.build_arg)
        self.bases = {plan.name: self._base_of(plan) for plan in self.lock_plans}
        list(asked_mounts(without_missing_binds(project)))  # which refuses a wrong --bind
        self.as_a_job = _as_a_job(self.place.site, command)
        for_gpus = [plan for plan in self.lock_plans if plan.flavor.vendor != "cpu"]
        for plan in for_gpus or self.lock_plans:
            asked_targets(request.gpu_arch, plan.flavor.variants[0])
        site = self.place.site
        if not (site.heavy_work_on_login or "SLURM_JOB_ID" in os.environ):
            project.reporter.warn(
                f"{site.title} forbids heavy work on login nodes. If this is one, build in a job:\n  {self.as_a_job}"
            )
        if self.output.runtime != "docker":  # which is built for elsewhere
            self._check_site(compatibility.format_problems(self.place.site, self.output, self.compress))
        for plan in self.lock_plans:
            self._check_site(compatibility.platform_problems(site, plan.flavor.platform, plan.flavor.name))
            self._check_site(compatibility.flavor_problems(self.place, plan.flavor))
            if plan.existing and not plan.stale_reason:
                self._check_torch(plan.existing)
            store.refuse_foreign_file(project, store.current_path(project, plan.name, self.output.kind))
            if self.frozen:
                require_fresh(project, plan)

    def describe(self, plan: LockPlan) -> dict[str, str | list[str]]:
        """Return the steps that `run` would take for one lock."""
        label = self.project.label
        path = label(store.current_path(self.project, plan.name, self.output.kind))
        steps = ["copy the starter"] if plan.needs_starter else []
        if plan.stale_reason or not plan.existing:
            steps += [f"lock {label(plan.folder)} ({plan.stale_reason})", f"build {path}"]
        elif self.bases[plan.name] or self.output.runtime == "docker" or plan.flavor.platform.suffix:
            # Only a registry, the daemon or a solver could say more.
            steps.append(f"build {path}")
        else:
            stored = self._plan(plan, self._with_gpu_arch(plan.existing), None).path
            steps.append(f"{'reuse' if self.output.open(stored).is_whole else 'build'} {label(stored)} as {path}")
        return {"name": plan.name, "path": path, "steps": steps}

    def run(self) -> Iterator[BuildResult]:
        project, start = self.project, time.monotonic()
        self.output.check_host(None)
        for lock_plan, lock in ensure_locks(project, self.lock_plans, frozen=self.frozen):
            if lock_plan.name not in self.bases:  # `auto` has taken another flavor
                store.refuse_foreign_file(project, store.current_path(project, lock_plan.name, self.output.kind))
                self.bases[lock_plan.name] = self._base_of(lock_plan)
            if lock_plan.stale_reason:
                self._check_torch(lock)
            if (chosen := self._with_gpu_arch(lock)) is not lock:
                lock = amend_lock(project, lock_plan, lock, gpu_arch=chosen.record.gpu_arch)
            base = None
            if argument := self.bases[lock_plan.name]:
                base = find_base(
                    project.for_platform(lock.platform),
                    argument,
                    lock.record.bases,
                    self.build_args,
                    frozen=self.frozen,
                )
                if not self.frozen:
                    lock = amend_lock(project, lock_plan, lock, bases=lock.record.bases | base.digests)
            with project.cache.shared_lock():  # until it is current, `clean` would take the new build for an old one
                result = self._build(self._plan(lock_plan, lock, base), start)
            yield result
            start = time.monotonic()

    def _base_of(self, plan: LockPlan) -> str:
        project, given = self.project, as_from_the_root(self.project, self.request.base) or self.project.settings.base
        current = store.current_path(project, plan.name, self.output.kind)
        base = choose_base(project, current, given, self.build_args)
        if plan.spec:
            plan.spec.on_custom_base = bool(base)
        with suppress(KilnError):  # a damaged image is about to be replaced
            if not (base or given) and (old := self.output.open(current).manifest) and old.base:
                again = "give --base again to keep it"
                project.reporter.warn(
                    f"{project.label(current)} has the base {old.base}, and this build drops it; {again}"
                )
        return base

    def _with_gpu_arch(self, lock: Lock) -> Lock:
        """Return the lock as it is once it remembers --gpu-arch."""
        if self.frozen or not (self.request.gpu_arch and lock.sources) or lock.variant.vendor == "cpu":
            return lock
        targets = asked_targets(self.request.gpu_arch, lock.variant)
        return lock if targets == lock.record.gpu_arch else with_fields(lock, gpu_arch=targets)

    def _plan(self, lock_plan: LockPlan, lock: Lock, base: Base | None) -> BuildPlan:
        settings = self.project.settings
        plan = BuildPlan(
            name=lock_plan.name,
            lock=lock,
            output=self.output,
            out_dir=settings.out_dir,
            compress=self.compress,
            compressor=compressor_of(self.project, self.compress, offline=self.request.offline),
            compiler=settings.compiler,
            base=base,
        )
        if plan.builtin_base:
            system = base_files(self.project, lock.platform, offline=self.request.offline)
            plan = replace(plan, shipped=plan.shipped | system)
        plan = self._with_project(plan, lock_plan.spec)
        plan = self._with_source_builds(plan) if lock.sources else plan
        if self.request.gpu_arch and not plan.gpu_arch and lock.variant.vendor != "cpu":
            self.project.reporter.note("--gpu-arch changes nothing, since no package has GPU code to compile")
        return plan

    def _with_project(self, plan: BuildPlan, spec: Spec | None) -> BuildPlan:
        packages = packages_to_install(self.project, spec, plan.lock)
        if self.request.include_project:
            record, code = included_project(self.project, packages)
        elif packages:
            record, code = ProjectRecord(packages=packages), {}
        else:
            return plan
        for package in (package for package in packages if package.version == UNKNOWN_VERSION):
            self.project.reporter.note(f"{package.file} computes its version and is not run, so {package.name} gets 0")
        return replace(plan, project=record, shipped=plan.shipped | installed_files(record, plan.lock) | code)

    def _with_source_builds(self, plan: BuildPlan) -> BuildPlan:
        from torchkiln.lock.builds.solver import builds_of  # slow to import

        project, lock = self.project.for_platform(plan.lock.platform), plan.lock
        builds, own = builds_of(project, lock, offline=self.request.offline), project.settings.build_env
        if plan.is_cross:
            host.refuse_cross_compiling(lock, builds)
        ignored = [name for name in host.ignored_variables(os.environ) if name not in own]
        if ignored and any(build.compilers for build in builds.values()):
            project.reporter.note(
                f"the locked compilers are used, without your {', '.join(ignored)}; [build_env] sets any"
            )
        has_cuda = any(build.cuda != "no" for build in builds.values())
        return replace(
            plan,
            builds=builds,
            build_variables=host.switches(os.environ) | dict(own),
            site_compiler=host.find_site_compiler(lock, builds),
            gpu_arch=choose_targets(project, lock, self.request.gpu_arch, self.place) if has_cuda else (),
            as_a_job=self.as_a_job,
        )

    def _build(self, plan: BuildPlan, start: float) -> BuildResult:
        project, offline = self.project, self.request.offline
        reused = plan.output.open(plan.path).is_whole
        if not reused:
            from torchkiln.image.assemble import build_image  # slow to import

            project.reporter.note(f"building {plan.name}: {plan.lock.describe()}")
            ignore_in_git(plan.out_dir, BUILD_FILES)
            build_image(project, plan, offline=offline)
        image, check = plan.output.open(plan.path), Check()
        if not self.request.no_check:
            container = container_spec(without_missing_binds(project), self.place.site, image)
            check = check_image(project, container, offline=offline)
        if not check.image_is_broken:
            image = store.make_current(project, image)
            is_the_setting = self.bases[plan.name] == project.settings.base  # which is to end when the setting does
            remember_base(image.path, "" if is_the_setting else self.bases[plan.name], self.build_args)
            mark_results_folder(project)
            update_wrappers(project, image)
            if (size := earlier_bytes(plan.out_dir)) > _MOST_EARLIER_BYTES:
                where = project.label(plan.out_dir / "builds")
                project.reporter.note(
                    f"earlier builds take {size / 1e9:.0f} GB in {where}; `torchkiln clean` removes them"
                )
        # In torchkiln's own clone, the code at hand is not meant for the starter.
        modules = image.manifest.modules if image.manifest and project.settings.envs_dir != STARTER else ()
        missing = third_party_imports(project, modules) if modules else []
        return BuildResult(plan, image, check, reused, time.monotonic() - start, missing)

    def _check_torch(self, lock: Lock) -> None:
        self._check_site(compatibility.torch_problems(self.place, lock.variant, lock.torch_release))

    def _check_site(self, problems: Iterable[compatibility.Problem]) -> None:
        """A site that was only detected need not be where the image will run, so its problems are only noted."""
        found = [] if self.request.no_check else list(problems)
        if self.request.lock.site or self.project.settings.site:
            compatibility.refuse(found)
        for problem in found:
            self.project.reporter.note(f"not for this site: {problem.message}; {problem.fix}")


def _as_a_job(site: Site, command: Sequence[str]) -> str:
    options = dict(allocate(site, _BUILD_JOB, wants_gpu=False, interactive=True).options)
    if partition := site.cpu_partition or site.interactive_partition or site.partition:
        options["--partition"] = partition
    if site.gpu_request != "none" and not {"--mem", "--cpus-per-task"} & set(site.rejects):
        options |= {"--cpus-per-task": "4", "--mem": "16G"}
    steps = " && ".join([*(f"module load {shlex.quote(name)}" for name in site.modules), shlex.join(command)])
    return shlex.join(["sbatch", *as_arguments(options.items()), "--wrap", steps])
