"""The cases in tests/cases/dockerfile. Each case.json holds what a reference builder's image printed.

`python -m tests.dockerfile.cases CASE...` measures cases with buildah, and writes the outputs into their files.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.containers import PLAIN, RICH, busybox_layer, running_registry, write_archive
from tests.support.server import Server
from tests.support.user import REPOSITORY

CASES = REPOSITORY / "tests/cases/dockerfile"

# buildah's defaults are more than root may have in a container.
_LIMITS = ("--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096")


def serve_files(server):
    server.files["/hello.txt"] = b"hello\n"
    server.files["/tool.tar.gz"] = (CASES / "add_local_tar/tool.tar.gz").read_bytes()


def build_options(folder, registry, server):
    """The same for buildah and for `convert`."""
    case, text = json.loads((folder / "case.json").read_text()), (folder / "Dockerfile").read_text()
    servers = {"REGISTRY": registry.host, "FILES": server.url}
    arguments = case["build_args"] | {name: value for name, value in servers.items() if f"ARG {name}" in text}
    target = [f"--target={case['target']}"] if "target" in case else []
    return [f"--build-arg={name}={value}" for name, value in arguments.items()] + target


def measure(folders, work):
    def buildah(*arguments):
        storage = ["--storage-driver=vfs", f"--root={work}/root", f"--runroot={work}/run"]
        return subprocess.check_output(["buildah", *storage, *arguments], text=True)

    (work / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    policy = f"--signature-policy={work}/policy.json"
    buildah("pull", policy, f"docker-archive:{write_archive(work / 'base.tar', busybox_layer(), PLAIN)}")
    with running_registry(work) as registry, Server() as server:
        registry.push("rich", busybox_layer(), RICH)
        serve_files(server)
        for folder in folders:
            case = json.loads((folder / "case.json").read_text())
            options = build_options(folder, registry, server)
            options += [f"--secret=id={name},src={folder / file}" for name, file in case.get("secrets", {}).items()]
            buildah(
                "build",
                policy,
                "--tls-verify=false",
                "--isolation=chroot",
                *_LIMITS,
                "--format=docker",
                "-t=case",
                *options,
                folder,
            )
            config = json.loads(buildah("inspect", "--type=image", "case"))["Docker"]["config"]
            container = buildah("from", policy, *_LIMITS, "--pull-never", "case").strip()
            for check in case["checks"]:
                started = (config.get("Entrypoint") or []) + (check["args"] or config.get("Cmd") or [])
                command = started if check["mode"] == "run" else check["args"]
                check["stdout"] = buildah("run", "--isolation=chroot", container, "--", *command)
            case["oracle"] = "buildah " + buildah("--version").split()[2]
            (folder / "case.json").write_text(json.dumps(case, indent=2) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure([CASES / name for name in sys.argv[1:]], Path(scratch))
