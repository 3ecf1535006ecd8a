"""Running commands in a Docker image as Apptainer would: as the user, in their folder, with their GPUs."""

import getpass
import io
import os
import signal
import socket
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from torchkiln.net.docker_daemon import daemon
from torchkiln.runtime.describe import host_vendor
from torchkiln.runtime.mounts import path_variables
from torchkiln.runtime.run_spec import RunSpec
from torchkiln.system.errors import DeviceError
from torchkiln.system.process import ProcessResult
from torchkiln.system.reporter import Reporter

# Docker says one of these when it lacks the means to pass a GPU on. nvidia-container-cli names other causes itself.
_NO_GPU = (
    "could not select device driver",
    "custom device",
    "known GPU vendor",
    "driver not loaded",
    "libnvidia-ml.so",
)
_FIXES = {
    "version mismatch": "the driver was upgraded while its old module is loaded; reboot the host",
    "unknown device": "CUDA_VISIBLE_DEVICES names a GPU that this host lacks; see nvidia-smi -L",
    "requirement error": "the driver is too old for this image; upgrade it, or build an older flavor",
}
# The flag of `docker run` for each option of the SDK's.
_FLAGS = {
    "network_mode": "--network",
    "ipc_mode": "--ipc",
    "user": "--user",
    "environment": "--env",
    "volumes": "--volume",
    "working_dir": "--workdir",
    "entrypoint": "--entrypoint",
    "devices": "--device",
    "group_add": "--group-add",
    "device_requests": "--gpus",
}


def create_options(spec: RunSpec, volumes: Sequence[str], variables: dict[str, str]) -> dict[str, Any]:
    """Return the SDK's options for a container."""
    # The user is not in the image's passwd file, and torch asks for their name and home.
    variables = {"HOME": "/tmp", "USER": getpass.getuser()} | variables
    options: dict[str, Any] = {
        "network_mode": "host",
        "ipc_mode": "host",  # a DataLoader needs more than Docker's 64 MB of shared memory
        "user": f"{os.getuid()}:{os.getgid()}",
        "volumes": list(volumes),
        "working_dir": spec.workdir,
        "entrypoint": [] if spec.image.id else [""],
    }
    # The daemon knows nothing of a Slurm job or of the user's mask.
    if spec.gpu == "nvidia" and (mask := os.environ.get("CUDA_VISIBLE_DEVICES")) != "":
        chosen = {"Count": -1} if mask is None else {"DeviceIDs": mask.split(",")}
        options["device_requests"] = [{"Capabilities": [["gpu"]], **chosen}]
    elif spec.gpu == "amd":
        nodes = [Path("/dev/kfd"), *Path("/dev/dri").glob("render*")]
        options["devices"] = ["/dev/kfd", "/dev/dri"]
        options["group_add"] = sorted({str(node.stat().st_gid) for node in nodes if node.exists()})
        variables |= {n: os.environ[n] for n in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if n in os.environ}
    fabric = [str(path) for name in ("infiniband", "cxi[0-9]*") for path in sorted(Path("/dev").glob(name))]
    options["devices"] = [*options.get("devices", ()), *fabric]
    options["environment"] = [f"{name}={value}" for name, value in variables.items()]
    return {name: value for name, value in options.items() if value}


class DockerLauncher:
    """A launcher that gets its volumes, its variables and the start of its command from a dry run of start.sh."""

    def __init__(
        self, reporter: Reporter, spec: RunSpec, words: Sequence[str], environ: dict[str, str], changed: set[str]
    ) -> None:
        self.reporter, self.spec = reporter, spec
        self._volumes, self._prefix = words[: words.index("--")], words[words.index("--") + 1 :]
        passed = {*path_variables(environ), *spec.site_env, *changed}
        self._variables = {name: environ[name] for name in sorted(passed)}

    @property
    def options(self) -> dict[str, Any]:
        return create_options(self.spec, self._volumes, self._variables)

    def capture(self, command: Sequence[str]) -> ProcessResult:
        stdout, stderr = io.BytesIO(), io.BytesIO()
        code = self._run(command, stdout, stderr, interactive=False)
        return ProcessResult(code, *(stream.getvalue().decode(errors="replace") for stream in (stdout, stderr)))

    def run_attached(self, command: Sequence[str]) -> int:
        try:
            with open(1, "wb", buffering=0, closefd=False) as stdout:
                return self._run(command, stdout, sys.stderr.buffer, interactive=True)
        except BrokenPipeError:  # the program ends as it would under any other runtime
            return 128 + signal.SIGPIPE

    def command_line(self, command: Sequence[str]) -> list[str]:
        flags = []
        for name, given in self.options.items():
            for value in given if isinstance(given, list) else [given]:
                if name == "device_requests":
                    value = f'"device={",".join(value["DeviceIDs"])}"' if "DeviceIDs" in value else "all"
                flags.append(f"{_FLAGS[name]}={value}")
        return ["docker", "run", "--rm", "-i", *flags, self.spec.image.tag, *self._prefix, *command]

    def _go_without_gpu(self, said: str, error: Exception) -> None:
        """Let a host that has no such GPU fall back on its CPU, and raise any other failure with its cause."""
        about_gpu = "nvidia" in said.lower() or any(sign in said for sign in _NO_GPU)
        if self.spec.gpu == "cpu" or not about_gpu:
            raise error
        install = "install the NVIDIA Container Toolkit, and restart Docker"
        if self.spec.gpu == host_vendor() or not any(sign in said for sign in _NO_GPU):
            fix = next(
                (fix for sign, fix in _FIXES.items() if sign in said), f"check nvidia-smi; if it works, {install}"
            )
            raise DeviceError(
                "Docker cannot give the image a GPU", f"{fix}; CUDA_VISIBLE_DEVICES= runs on the CPU", said
            )
        needs = f"; on a host with a GPU, {install}" if self.spec.gpu == "nvidia" else ""
        self.reporter.note(f"Docker has no GPU to give on this host, so the image runs without one ({said}){needs}")

    def _run(self, command: Sequence[str], stdout: IO[bytes], stderr: IO[bytes], *, interactive: bool) -> int:
        from docker.errors import APIError  # slow to import
        from docker.utils.socket import STDERR, frames_iter

        terminal = interactive and sys.stdin.isatty() and sys.stdout.isatty()
        with daemon("running the image") as client:
            options: dict[str, Any] = self.options | {"stdin_open": interactive, "tty": terminal}
            container = client.containers.create(self.spec.image.tag, [*self._prefix, *command], **options)
            try:
                streams = {"stdin": int(interactive), "stdout": 1, "stderr": 1, "stream": 1}
                connection: Any = container.attach_socket(params=streams)
                try:
                    container.start()
                except APIError as error:
                    self._go_without_gpu(str(error.explanation or error), error)
                    self.spec = self.spec.changed(gpu="cpu")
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
    with suppress(OSError):  # it may have ended already
        container.resize(*reversed(os.get_terminal_size()))
    tty.setraw(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, saved)
