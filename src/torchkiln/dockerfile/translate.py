"""Following a Dockerfile's stages, as far as the target needs them."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations, takewhile
from typing import Any

from torchkiln.catalog.platforms import own_platform
from torchkiln.dockerfile import copy_step, home, run_step, variables
from torchkiln.dockerfile.context import Context
from torchkiln.dockerfile.quoting import quote
from torchkiln.dockerfile.stage import Stage
from torchkiln.dockerfile.syntax import Dockerfile, Instruction, parse_dockerfile, split_words
from torchkiln.dockerfile.words import literal
from torchkiln.net.registry import Reference
from torchkiln.system.errors import InputError, suggest

Resolve = Callable[[Reference], tuple[Reference, dict[str, Any] | None]]
"""This gives the name to build from, and the image's configuration if that can be had."""

_ARCH = own_platform().oci_architecture
_PLATFORM = {
    f"{role}{name}": value
    for role in ("TARGET", "BUILD")
    for name, value in {"PLATFORM": f"linux/{_ARCH}", "OS": "linux", "ARCH": _ARCH, "VARIANT": ""}.items()
}
_PROXIES = re.compile(r"(https?|ftp|all|no)_proxy", re.IGNORECASE)
_WITHOUT_EFFECT = {
    "EXPOSE": "Apptainer uses the host's network",
    "HEALTHCHECK": "Apptainer does not watch containers",
    "STOPSIGNAL": "Apptainer passes signals on as they come",
}
_MOST_STAGES = 100


@dataclass
class Translation:
    dockerfile: Dockerfile
    context: Context
    build_args: Mapping[str, str]
    resolve: Resolve
    shared: frozenset[int] = frozenset()
    """Several stages start from each of these, so they are built by themselves, once."""
    needed: dict[str, Stage] = field(default_factory=dict)
    """These are the stages of the definition, each after those that it copies from."""

    def __post_init__(self) -> None:
        self._outer = Stage("scratch", {}, self.dockerfile.escape)
        self._outer.args = {name: literal(self.build_args.get(name, text)) for name, text in _PLATFORM.items()}
        self._blocks: list[list[Instruction]] = []
        self._done: dict[int, Stage] = {}
        self._open: list[int] = []
        for instruction in self.dockerfile.instructions:
            if instruction.keyword == "FROM":
                self._blocks.append([instruction])
            elif self._blocks:
                self._blocks[-1].append(instruction)
            elif instruction.keyword == "ARG":
                variables.declare_args(self._outer, instruction, self.build_args, {})
            else:
                raise instruction.refuse(f"{instruction.keyword} comes before FROM", "only ARG may")
        opening = takewhile(lambda each: each.keyword != "FROM", self.dockerfile.instructions)
        firsts = [*opening, *(block[0] for block in self._blocks[:1])]
        self._opening_comments = tuple(line for instruction in firsts for line in instruction.comments)
        if len(self._blocks) > _MOST_STAGES:
            raise self._blocks[-1][0].refuse(f"over the limit of {_MOST_STAGES} stages", "split the file")
        self._names = [self._header(block[0])[1] for block in self._blocks]

    def run(self, target: str, label: str) -> Stage:
        if not self._blocks:
            raise InputError(f"{label} has no FROM", "is it a Dockerfile?")
        if target and target.lower() not in self._names:
            named = list(filter(None, self._names))
            raise InputError(
                f"{label} has no stage {target!r}", suggest(target, named) if named else "name one with AS"
            )
        stage = self._stage(self._names.index(target.lower()) if target else len(self._blocks) - 1)
        self.needed[stage.name] = stage
        if stage.user:
            stage.warn(stage.user, "USER holds only while building: Apptainer runs an image as whoever starts it")
        home.warn_of_limits(stage)
        hidden = re.match(r"/(root|tmp|var/tmp)(?=/|$)", (stage.workdir and stage.workdir.text) or "")
        if hidden and stage.workdir_set_by:
            stage.warn(stage.workdir_set_by, f"{hidden[0]} can be hidden by the host's when Apptainer runs; use /opt")
        for trigger in stage.triggers:
            stage.warn(trigger, "ONBUILD is left out: an image built on this one will not run it")
        declared = " ".join(each.text for each in self.dockerfile.instructions if each.keyword in ("ARG", "ONBUILD"))
        for name in self.build_args.keys() - set(re.split(r"[\s=]", declared)) - _PLATFORM.keys():
            if not _PROXIES.fullmatch(name):
                stage.warnings.append(f"no ARG takes --build-arg {name}")
        return stage

    def forks(self) -> frozenset[int]:
        """Return the stages whose steps would run several times, and at which the stages that have them part."""
        lineages = [stage.lineage for stage in self.needed.values()]
        return frozenset(
            common[-1]
            for one, other in combinations(lineages, 2)
            if (common := [number for number in one if number in other])
            and any(each.keyword in ("RUN", "ADD") for number in common for each in self._blocks[number])
        )

    def _header(self, instruction: Instruction) -> tuple[str, str]:
        found = re.fullmatch(r"(\S+)(?:\s+as\s+([a-z][\w.-]*))?", instruction.text, re.IGNORECASE)
        if not found:
            raise instruction.refuse("FROM takes an image, and perhaps AS NAME", "a comment needs a line of its own")
        return found[1], (found[2] or "").lower()

    def _stage(self, number: int, asked_by: Instruction | None = None) -> Stage:
        start, *body = self._blocks[number]
        if number in self._open:
            raise (asked_by or start).refuse("this stage depends on itself", "copy only from other stages")
        if number not in self._done:
            self._open.append(number)
            stage = self._begin(number, start)
            triggers, stage.triggers = stage.triggers, []
            stage.keep_comments(start if number else replace(start, comments=self._opening_comments))
            for instruction in (*triggers, *body):
                stage.keep_comments(instruction)
                self._apply(stage, instruction)
                home.note_use(stage, instruction)
            self._done[self._open.pop()] = stage
        return self._done[number]

    def _begin(self, number: int, start: Instruction) -> Stage:
        for flag, value in start.flags:
            platform = self._outer.text(start, value)
            if flag != "platform" or not re.fullmatch(
                rf"(linux/)?({_ARCH}|{own_platform().machine})(/.*)?|linux|", platform
            ):
                raise start.refuse(f"FROM --{flag}={platform} cannot be built here", f"only linux/{_ARCH} can")
        image = self._outer.text(start, self._header(start)[0])
        if image and image.lower() in self._names[:number]:
            # Apptainer has no stage that starts from another, so it gets that one's steps or its files.
            parent = self._stage(parent_number := self._names.index(image.lower()))
            stage = copy.deepcopy(parent)
            if parent_number in self.shared:
                self.needed.setdefault(parent.name, parent)
                stage.start_from_files(start)
        else:
            stage = self._from_image(start, image)
        stage.name = self._names[number] or f"stage-{number}"
        stage.cmd_is_own, stage.lineage = False, (*stage.lineage, number)
        return stage

    def _from_image(self, instruction: Instruction, image: str) -> Stage:
        if image == "scratch":
            return Stage(image, {}, self.dockerfile.escape, has_shell=False, entrypoint=[], cmd=[])
        try:
            reference, config = self.resolve(Reference.parse(image))
        except InputError as error:
            raise instruction.refuse(
                error.message, f"{error.hint}; an ARG in it needs a default or --build-arg"
            ) from error
        stage = Stage(str(reference), config, self.dockerfile.escape)
        proxies = {name: text for name, text in self.build_args.items() if _PROXIES.fullmatch(name)}
        stage.set(instruction, *(stage.export_arg(name, text) for name, text in proxies.items()))
        if config is not None:
            self._inherit(stage, instruction, config)
        return stage

    def _inherit(self, stage: Stage, instruction: Instruction, config: dict[str, Any]) -> None:
        """Take over what Apptainer does not take from a base image."""
        stage.entrypoint, stage.cmd = config.get("Entrypoint") or [], config.get("Cmd") or []
        stage.shell = tuple(config.get("Shell") or stage.shell)
        lines = [f"export HOME={quote(stage.base_env['HOME'])}"] if "HOME" in stage.base_env else []
        if folder := config.get("WorkingDir"):
            stage.workdir = literal(folder)
            stage.enter_workdir(instruction)
        if (user := config.get("User")) and user not in ("root", "0"):
            stage.user = instruction
            lines.append(f"kiln_user={quote(user)}")
        stage.set(instruction, *lines)
        stage.triggers = [trigger for text in config.get("OnBuild") or () for trigger in _reparse(instruction, text)]

    def _source_stage(self, instruction: Instruction, name: str) -> str:
        if name.isdecimal() and int(name) >= len(self._blocks):
            raise instruction.refuse(f"there is no stage {name}", "stages count from 0")
        if name.isdecimal() or name.lower() in self._names:
            stage = self._stage(int(name) if name.isdecimal() else self._names.index(name.lower()), instruction)
        else:
            stage = Stage(self._from_image(instruction, name).image, None, self.dockerfile.escape)
            stage.name = "image-" + re.sub(r"[^a-z0-9]+", "-", name.lower())
        self.needed.setdefault(stage.name, stage)
        return stage.name

    def _apply(self, stage: Stage, instruction: Instruction) -> None:
        files = copy_step.Files(self.context, self._source_stage)
        match instruction.keyword:
            case "ARG":
                variables.declare_args(stage, instruction, self.build_args, self._outer.args)
            case "ENV":
                variables.set_env(stage, instruction)
            case "LABEL":
                variables.set_labels(stage, instruction)
            case "MAINTAINER":
                variables.add_label(stage, instruction, "maintainer", instruction.text)
            case "WORKDIR":
                variables.set_workdir(stage, instruction)
            case "USER":
                variables.set_user(stage, instruction)
            case "COPY" | "ADD":
                copy_step.copy(stage, instruction, files)
            case "RUN":
                run_step.run(stage, instruction, files)
            case "SHELL":
                run_step.set_shell(stage, instruction)
            case "CMD" | "ENTRYPOINT":
                run_step.set_command(stage, instruction)
            case "ONBUILD":
                bodies = "".join(heredoc.raw for heredoc in instruction.heredocs)
                stage.triggers += _reparse(instruction, f"{instruction.text}\n{bodies}")
            case "VOLUME":
                folders = instruction.as_list or split_words(instruction.text, stage.escape)
                stage.post += [f"kiln_folder {stage.value(instruction, folder).shell()}" for folder in folders]
                stage.warn(instruction, "a VOLUME is only an empty, read-only folder; bind one over it with --bind")
            case "FROM":
                raise instruction.refuse("ONBUILD cannot hold FROM", "remove the line")
            case keyword:
                stage.warn(instruction, f"{keyword} is left out: {_WITHOUT_EFFECT[keyword]}")


def _reparse(at: Instruction, text: str) -> list[Instruction]:
    return [replace(each, origin=at.origin) for each in parse_dockerfile(text, str(at.origin)).instructions]
