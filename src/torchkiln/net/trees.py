"""Packages that come as a source tree: a git commit, an archive or a folder."""

import os
import re
import shutil
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs

from torchkiln.net.http import Http
from torchkiln.net.urls import redact
from torchkiln.system import process
from torchkiln.system.cache import Bucket, Cache
from torchkiln.system.errors import InputError, Unavailable
from torchkiln.system.files import fingerprint, stays_inside
from torchkiln.system.text import read_text

_COMMIT = re.compile("[0-9a-f]{40}")
_USES_TORCH = re.compile(r"^\s*(import|from) torch\b|^requires *=[^\]]*[\"']torch\b", re.MULTILINE)


@dataclass(frozen=True)
class GitAddress:
    repository: str
    ref: str
    subdirectory: str

    @classmethod
    def parse(cls, url: str) -> "GitAddress":
        address = url.removeprefix("git+").partition("#")[0]
        # pip also took scp's form, and GitHub no longer serves git://.
        address = re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", address)
        address = address.replace("git://github.com/", "https://github.com/")
        found = re.fullmatch(r"([a-z]+://[^/]*/[^@]*)(?:@(\w.*))?", address)
        if not found:
            raise InputError(f"{redact(url)} is not a git address", "write git+https://HOST/PATH@REF")
        return cls(found[1], found[2] or "", subdirectory_of(url))

    def __str__(self) -> str:
        folder = f"#subdirectory={self.subdirectory}" if self.subdirectory else ""
        return f"git+{self.repository}{'@' if self.ref else ''}{self.ref}{folder}"


def is_git(url: str) -> bool:
    return url.startswith(("git+", "git://"))


def subdirectory_of(url: str) -> str:
    return parse_qs(url.partition("#")[2]).get("subdirectory", [""])[0]


def check_out(http: Http, cache: Cache, address: GitAddress, folder: Path, *, offline: bool = False) -> str:
    """Put the ref's files into `folder`, and return its commit."""
    if not shutil.which("git"):
        raise Unavailable(f"git is needed for {redact(address.repository)}", "install it, or `module load git`")
    remote = http.requested_form(address.repository)
    mirror = cache.path(Bucket.GIT) / fingerprint(redact(address.repository))[:16]
    env = os.environ | http.mirrors.network_variables | {"GIT_TERMINAL_PROMPT": "0"}

    def git(where: Path, *arguments: str | Path) -> process.ProcessResult:
        return process.capture(["git", "-C", where, *arguments], env=env)

    def commit_of(ref: str) -> str:
        return git(mirror, "rev-parse", "--verify", "--quiet", f"{ref}^{{commit}}").stdout.strip()

    with cache.lock_path(mirror):
        mirror.mkdir(parents=True, exist_ok=True)
        git(mirror, "init", "--quiet", "--bare").require("git init")
        commit = commit_of(address.ref) if _COMMIT.fullmatch(address.ref) else ""
        if not commit:
            if offline:
                raise Unavailable(f"--offline, but the cache lacks {redact(str(address))}", "build once online")
            refs = ("+HEAD:refs/default", "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
            fetched = git(mirror, "fetch", "--quiet", "--prune", "--update-head-ok", "--", remote, *refs)
            if fetched.code:
                hint = "check the address, and that `git clone` can read it without asking for a password"
                raise Unavailable(f"cannot fetch {redact(address.repository)}", hint, fetched.tail)
            commit = commit_of(address.ref or "refs/default")
        # A pull request's ref, or a commit that is on no branch, has to be asked for by name.
        if not commit and git(mirror, "fetch", "--quiet", "--", remote, f"+{address.ref}:refs/asked").code == 0:
            commit = commit_of("refs/asked")
        if not commit:
            message = f"{redact(address.repository)} has no branch, tag or commit {address.ref!r}"
            raise InputError(message, "correct the part after the @")
        (mirror / "FETCH_HEAD").unlink(missing_ok=True)  # it holds the address, with its variables filled in
        git(mirror, "clone", "--quiet", "--shared", "--no-checkout", ".", folder).require("git clone")
    git(folder, "checkout", "--quiet", commit).require("git checkout")
    if (folder / ".gitmodules").exists():
        git(folder, "remote", "set-url", "origin", remote)
        git(folder, "submodule", "update", "--init", "--recursive").require("fetching the git submodules")
    return commit


def unpack(archive: Path, folder: Path) -> Path:
    """Unpack a source archive and return its top folder."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if zipfile.is_zipfile(archive):
            shutil.unpack_archive(archive, folder, "zip")
        else:
            with tarfile.open(archive) as tar:
                _unpack_tar(tar, archive.name, folder)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, KeyError) as error:
        raise InputError(f"{archive.name} is not a source archive: {error}", "check its address") from error
    entries = list(folder.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def _unpack_tar(tar: tarfile.TarFile, label: str, folder: Path) -> None:
    """Write no file through a link, and leave no link that leads out. Older Pythons have no filter that does so."""

    def refusal(member: tarfile.TarInfo) -> InputError:
        return InputError(f"{label} has a path that leads out of its folder: {member.name}", "distrust this archive")

    links = {Path(member.name): member for member in tar if member.issym()}
    for member in tar:
        name, path = Path(member.name), folder / member.name
        if name.is_absolute() or ".." in name.parts or any(parent in links for parent in name.parents):
            raise refusal(member)
        (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if (member.isfile() or member.islnk()) and (content := tar.extractfile(member)):
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
            path.chmod(0o755 if member.mode & 0o100 else 0o644)
            os.utime(path, (member.mtime, member.mtime))
    for name, member in links.items():
        (folder / name).symlink_to(member.linkname)
    for name, member in links.items():
        if not stays_inside(folder / name, folder):
            raise refusal(member)


def package_folder(tree: Path, url: str) -> Path:
    """Return the folder of an unpacked tree that an address's #subdirectory names."""
    folder = tree / subdirectory_of(url)
    if not (stays_inside(folder, tree) and folder.is_dir()):
        raise InputError(
            f"{redact(url)} has no folder {subdirectory_of(url)!r}", "correct the part after #subdirectory="
        )
    return folder


def builds_against_torch(folder: Path) -> bool:
    files = [path for name in ("setup.py", "pyproject.toml") if (path := folder / name).is_file()]
    return any(_USES_TORCH.search(read_text(path, path.name)) for path in files)
