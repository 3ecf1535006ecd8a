"""The user's own packages, described from pyproject.toml, setup.cfg and setup.py. None of these is run."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from torchkiln.project.model import Project
from torchkiln.spec.model import Spec
from torchkiln.spec.own_package import SCRIPT_GROUPS, UNKNOWN_VERSION, OwnPackage
from torchkiln.spec.readers.context import Source
from torchkiln.spec.readers.setup_files import declared_by_setup, parse_config
from torchkiln.spec.readers.setup_script import listed_lines, parse_script
from torchkiln.system import process
from torchkiln.system.assets import is_torchkilns_own_clone
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin, line_of, parse_toml, read_text

_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_NOT_A_PACKAGE = "correct its metadata, or set package = false under [tool.uv] to leave it out"
_NAME = re.compile(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", re.ASCII)
_ENTRY_POINT = re.compile(r"[\w.-]+( *: *[\w.]+)? *(\[[\w ,.-]*\])?")
_VERSION_LINE = re.compile(r"""(?im)^(?:_*version_* *(?:: *str *)?= *)+["']([^"']+)["']|\Av?(\d[\w.+!-]*)\s*\Z""")


def own_packages(project: Project, spec: Spec | None) -> Iterator[OwnPackage]:
    """Yield the package at the top of the project, the one whose file is the spec, and those that it names with -e."""
    return (package for package, _ in _described(project, spec))


def require_known_versions(project: Project, spec: Spec | None) -> None:
    """Refuse an own package whose version is computed, unless a file, a git tag or a setting gives it."""
    for package, files in _described(project, spec):
        if package.version == UNKNOWN_VERSION and (origin := files.computes_its_version()):
            message = f"the version of {package.name} is computed, and no file or git tag gives it ({origin})"
            hint = 'set project_version = "1.0" in torchkiln.toml, with the right number, or run: git fetch --tags'
            raise InputError(message, hint)


def _described(project: Project, spec: Spec | None) -> Iterator[tuple[OwnPackage, "_PackageFiles"]]:
    folders = [] if is_torchkilns_own_clone(project.root) else [project.root]
    if spec:
        folders += [*(path.parent for path in spec.files[:1] if path.name in _FILES), *spec.editable]
    for folder in dict.fromkeys(folders):
        with Source(folder, f"the package in {project.label(folder)}/", "").expecting(_NOT_A_PACKAGE):
            if (files := _PackageFiles(project, folder)).is_a_package:
                yield files.describe(), files


@dataclass
class _PackageFiles:
    project: Project
    folder: Path

    def __post_init__(self) -> None:
        self.texts = {name: self._read(name) for name in _FILES}
        self.pyproject = parse_toml(self.texts["pyproject.toml"], self.project.label(self.folder / "pyproject.toml"))
        self.script = parse_script(self.texts["setup.py"])
        self.config = parse_config(self.folder / "setup.cfg")
        self.declared = declared_by_setup(self.folder)
        self.given_name = self._toml("project.name") or self._toml("tool.poetry.name")
        setup_file = "setup.py" if self.texts["setup.py"] else "setup.cfg"
        self.main_file = self.folder / ("pyproject.toml" if self.given_name else setup_file)

    @property
    def is_a_package(self) -> bool:
        if False in (self._toml("tool.uv.package"), self._toml("tool.poetry.package-mode")):
            return False
        calls_setup = re.search("setuptools|distutils|skbuild", self.texts["setup.py"])
        return bool(self.given_name or calls_setup or (self.declared and self.declared.name))

    def describe(self) -> OwnPackage:
        name = self.given_name or (self.declared and self.declared.name) or self.folder.name
        name = name if _NAME.fullmatch(name) else re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "project"
        places = self._places()
        renamed = {module: place for module, place in places if module and Path(place).name != module}
        above = [Path(place).parent if module else place for module, place in places if module not in renamed]
        requires = self._toml("project.dependencies") or (self.declared.install_requires if self.declared else ())
        return OwnPackage(
            name=name,
            version=next(filter(None, map(_as_version, self._versions(name, above))), UNKNOWN_VERSION),
            file=self.project.relative(self.main_file),
            folders=tuple(dict.fromkeys(self.project.relative(self.folder / each) for each in above)),
            renamed={module: self.project.relative(self.folder / place) for module, place in renamed.items()},
            requires=tuple(filter(None, map(_as_requirement, requires))),
            entry_points=self._entry_points(),
        )

    def computes_its_version(self) -> Origin | None:
        """Return where the version is left to code. A package that gives none at all has the version 0."""
        patterns = {
            "pyproject.toml": r"""^dynamic *= *\[[^]]*["']version""",
            "setup.py": r"""\b(use_scm_)?version *= *[^"'\s\d]""",
            "setup.cfg": r"^version *= *(attr|file):",
        }
        if self.declared and _as_version(self.declared.version):
            return None
        places = ((name, line_of(self.texts[name], pattern)) for name, pattern in patterns.items())
        return next((Origin(self.project.label(self.folder / name), line) for name, line in places if line), None)

    def _places(self) -> list[tuple[str, str]]:
        """Return each package with its folder. A folder that holds several has no name."""
        written = self.config.get("options", "package_dir", fallback="").splitlines()
        in_config = {key.strip(): place.strip() for key, _, place in (line.partition("=") for line in written) if place}
        mapped = self._toml("tool.setuptools.package-dir") or self._argument("package_dir") or in_config
        hatch = self._toml("tool.hatch.build.targets.wheel") or self._toml("tool.hatch.build") or {}
        holders = [
            *(self._toml("tool.setuptools.packages.find.where") or ()),
            *(each.get("from", ".") for each in self._toml("tool.poetry.packages") or ()),
            *(os.path.dirname(each.rstrip("/")) for each in hatch.get("packages", ())),  # noqa: PTH120
            *hatch.get("sources", ()),
            *filter(None, map(self._toml, ("tool.pdm.build.package-dir", "tool.maturin.python-source"))),
            *filter(None, [self._toml("tool.uv.build-backend.module-root")]),
        ]
        places = [(key, place) for key, place in mapped.items() if place is not None and "." not in key]
        places += [("", holder) for holder in holders]
        if places:
            return places
        # Research code also has src as a package of that name, and imports it so.
        return [("", "src"), ("", ".")] if (self.folder / "src").is_dir() else [("", ".")]

    def _versions(self, name: str, folders: list[Any]) -> Iterator[str]:
        """Yield the version that is written out, then the setting's, those in the usual files, and git's tag."""
        yield from (self._toml("project.version"), self._toml("tool.poetry.version"))
        in_setup = self.declared.version if self.declared else ""
        yield from (in_setup, self.project.settings.project_version)
        dynamic = self._toml("tool.setuptools.dynamic.version") or dict(re.findall(r"(attr|file): *(\S+)", in_setup))
        named = [dynamic.get("file"), self._toml("tool.hatch.version.path"), self._toml("tool.pdm.version.path")]
        module = dynamic.get("attr", "").rpartition(".")[0].replace(".", "/") or re.sub("[.-]", "_", name)
        endings = (".py", "/__init__.py", "/version.py", "/_version.py", "/__version__.py", "/__about__.py")
        usual = [f"{folder}/{stem}{end}" for folder in folders for stem in (module, module.lower()) for end in endings]
        # A package's folder often has another name than the package. setup.py may name the file that it reads.
        node = self.script and self.script.arguments.get("version")
        texts = [text for text in self.script.texts_behind(node) if len(text) < 99] if self.script and node else []
        read = ["/".join(texts[start : start + count]) for count in (1, 2, 3) for start in range(len(texts))]
        inits = [path.parent for folder in folders for path in (self.folder / folder).glob("*/__init__.py")]
        sole = [path for path in inits if not path.name.startswith("test")]
        usual += [f"{sole[0]}{end}" for end in endings] if len(sole) == 1 else []
        usual += ["VERSION", "version.txt", *(each for each in read if re.search(r"(?i)version|\.py$", each))]
        for file in [*(each[0] if isinstance(each, list) else each for each in named if each), *usual]:
            yield from (found[1] or found[2] for found in _VERSION_LINE.finditer(self._read(file)))
        if shutil.which("git"):
            yield process.capture(["git", "-C", self.folder, "describe", "--tags", "--abbrev=0"]).stdout
        yield self._toml("tool.setuptools_scm.fallback_version") or self._toml("tool.hatch.version.fallback-version")

    def _entry_points(self) -> dict[str, dict[str, str]]:
        listed = self._argument("entry_points") or {}
        if isinstance(listed, str):
            listed = dict(re.findall(r"(?ms)^\s*\[(.+?)\](.*?)(?=^\s*\[|\Z)", listed))
        if self.config.has_section("options.entry_points"):
            listed = dict(self.config.items("options.entry_points")) | listed
        groups = {
            group: {name.strip(): target for name, _, target in (line.partition("=") for line in listed_lines(lines))}
            for group, lines in listed.items()
            if lines
        }
        groups |= self._toml("tool.poetry.plugins") or {}
        groups |= self._toml("project.entry-points") or {}
        for group, key in zip(SCRIPT_GROUPS, ("scripts", "gui-scripts"), strict=True):
            tables = groups.get(group, {}), self._toml(f"tool.poetry.{key}") or {}, self._toml(f"project.{key}") or {}
            groups[group] = {name: target for table in tables for name, target in table.items()}
        return {group: self._checked(group, entries) for group, entries in groups.items() if entries}

    def _checked(self, group: str, entries: dict[str, Any]) -> dict[str, str]:
        """Return the entry points once they are checked, since they become file names and lines of code."""
        # Poetry also has tables, for a function or for a file.
        targets = {n: t if isinstance(t, str) else t.get("callable") or t["reference"] for n, t in entries.items()}
        for name, target in targets.items():
            is_a_script = group in SCRIPT_GROUPS
            if not (
                re.fullmatch(r"\w[\w.+-]*" if is_a_script else r"[^\n\r=\[]+", name)
                and re.fullmatch(r"[\w.: -]+", group)
                and _ENTRY_POINT.fullmatch(target.strip())
                and (":" in target or not is_a_script)
            ):
                file = next((each for each, text in self.texts.items() if name in text), self.main_file.name)
                where = Origin(self.project.label(self.folder / file), line_of(self.texts[file], re.escape(name)))
                message = f"the entry point {name} = {target!r} cannot be installed ({where})"
                raise InputError(message, "write it as name = module:function")
        return {name: target.strip() for name, target in targets.items()}

    def _toml(self, path: str) -> Any:
        value: Any = self.pyproject
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def _argument(self, name: str) -> Any:
        return self.script.argument(name) if self.script else None

    def _read(self, name: str | Path) -> str:
        path = self.folder / name
        return read_text(path, self.project.label(path)) if os.path.isfile(path) else ""  # noqa: PTH113


def _as_version(text: str | None) -> str:
    with suppress(InvalidVersion):
        return str(Version(str(text)))
    return ""


def _as_requirement(text: str) -> str:
    """Return a line as a requirement. One with an address is left out, since that may hold a password."""
    with suppress(InvalidRequirement):
        return "" if Requirement(text).url else str(Requirement(text))
    return ""
