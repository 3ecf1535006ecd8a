"""Running commands in a Docker image as Apptainer would: as the user, in their folder, with their GPUs."""

import getpass
import io
import os
import socket
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from docker.errors import APIError
from docker.types import DeviceRequest
from docker.utils.socket import STDERR, frames_iter

from torchkiln.image.store import Image
from torchkiln.net.docker_daemon import daemon
from torchkiln.process import ProcessResult
from torchkiln.reporter import Reporter

_AMD_DEVICES = ("/dev/kfd", "/dev/dri")
_NO_GPU = ("could not select device driver", "nvidia-container-cli", "custom device", "known GPU vendor")


def gpu_options(vendor: str) -> dict[str, Any]:
    if vendor == "nvidia":
        # The daemon knows nothing of a Slurm job or of the user's mask.
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen: dict[str, Any] = {"count": -1} if mask is None else {"device_ids": mask.split(",")}
        return {"device_requests": [DeviceRequest(capabilities=[["gpu"]], **chosen)]} if mask != "" else {}
    if vendor == "amd":
        nodes = [Path("/dev/kfd"), *Path("/dev/dri").glob("render*")]
        groups = sorted({str(node.stat().st_gid) for node in nodes if node.exists()})
        return {"devices": list(_AMD_DEVICES), "group_add": groups}
    return {}


@dataclass
class DockerLauncher:
    reporter: Reporter
    image: Image
    vendor: str
    folders: Sequence[str]
    """The current folder as a bind, if it can be one."""
    binds: Sequence[str]

    def capture(self, command: Sequence[str]) -> ProcessResult:
        stdout, stderr = io.BytesIO(), io.BytesIO()
        code = self._run(command, stdout, stderr, interactive=False)
        return ProcessResult(
            code, stdout.getvalue().decode(errors="replace"), stderr.getvalue().decode(errors="replace")
        )

    def run_attached(self, command: Sequence[str]) -> int:
        return self._run(command, sys.stdout.buffer, sys.stderr.buffer, interactive=True)

    def command_line(self, command: Sequence[str]) -> list[str]:
        gpu = {"nvidia": ["--gpus=all"], "amd": [f"--device={device}" for device in _AMD_DEVICES]}
        return [
            *("docker", "run", "--rm", "-i", "--network=host", "--ipc=host", f"--user={os.getuid()}:{os.getgid()}"),
            *(f"--volume={bind}" for bind in (*self.folders, *self.binds)),
            *(f"--workdir={Path.cwd()}" for _ in self.folders),
            *gpu.get(self.vendor, ()),
            *(self.image.tag, *command),
        ]

    def options(self, command: Sequence[str]) -> dict[str, Any]:
        masks = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if self.vendor == "amd" else ()
        # The user is not in the image's passwd file, and torch asks for their name and home.
        env = {"HOME": "/tmp", "USER": getpass.getuser()} | {n: os.environ[n] for n in masks if n in os.environ}
        return {
            "image": self.image.tag,
            "command": list(command),
            "entrypoint": None if self.image.manifest else [""],
            "user": f"{os.getuid()}:{os.getgid()}",
            "environment": env,
            "volumes": [*self.folders, *self.binds],
            "working_dir": str(Path.cwd()) if self.folders else None,
            "network_mode": "host",
            "ipc_mode": "host",  # a DataLoader needs more than Docker's 64 MB of shared memory
            **gpu_options(self.vendor),
        }

    def _run(self, command: Sequence[str], stdout: IO[bytes], stderr: IO[bytes], *, interactive: bool) -> int:
        terminal = interactive and sys.stdin.isatty() and sys.stdout.isatty()
        with daemon("running the image") as client:
            container = client.containers.create(**self.options(command), stdin_open=interactive, tty=terminal)
            try:
                streams = {"stdin": int(interactive), "stdout": 1, "stderr": 1, "stream": 1}
                connection: Any = container.attach_socket(params=streams)
                try:
                    container.start()
                except APIError as error:
                    if self.vendor == "cpu" or not any(sign in str(error) for sign in _NO_GPU):
                        raise
                    self.reporter.note("Docker has no GPU to give on this host, so the image runs without one")
                    self.vendor = "cpu"
                    return self._run(command, stdout, stderr, interactive=interactive)
                if interactive:
                    threading.Thread(target=_send_input, args=(connection,), daemon=True).start()
                with _raw_terminal(container) if terminal else nullcontext():
                    for stream, data in frames_iter(connection, terminal):
                        target = stderr if stream == STDERR else stdout
                        target.write(data)
                        target.flush()
                return int(container.wait()["StatusCode"])
            finally:
                container.remove(force=True)


def _send_input(connection: Any) -> None:
    channel = getattr(connection, "_sock", connection)  # the SDK wraps a Unix socket, for reading only
    with suppress(OSError):
        while data := os.read(sys.stdin.fileno(), 1 << 16):
            channel.sendall(data)
        channel.shutdown(socket.SHUT_WR)


@contextmanager
def _raw_terminal(container: Any) -> Iterator[None]:
    saved = termios.tcgetattr(sys.stdin)
    with suppress(APIError):  # it may have ended already
        container.resize(*reversed(os.get_terminal_size()))
    tty.setraw(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, saved)
