"""A real Docker daemon, a real registry, and base images made from this machine's Debian packages."""

import fcntl
import gzip
import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests

from torchkiln.image.base import as_mapped_root

PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PLAIN = {"Env": [PATH, "BASE_LIBS=/base/lib"], "Cmd": ["/bin/sh"]}
RICH = {
    "Env": [PATH, "APP_HOME=/srv/app", "NOTE=note.txt"],
    "WorkingDir": "/srv/app",
    "Entrypoint": ["echo", "base"],
    "Cmd": ["default"],
}
AS_ROOT = [sys.executable, "-I", as_mapped_root.__file__]


def require(*programs):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def busybox_layer(**files):
    """A root with busybox and bash, and any further files by their paths."""
    require("busybox", "bash-static")
    folders = "bin dev etc home opt proc root sys tmp usr usr/bin usr/local usr/local/bin var var/tmp"
    applets = subprocess.check_output(["busybox", "--list"], text=True).split()
    links = {f"bin/{name}": "busybox" for name in applets if name not in ("busybox", "bash")}
    contents = {
        "bin/busybox": Path(shutil.which("busybox")).read_bytes(),
        "bin/bash": Path(shutil.which("bash-static")).read_bytes(),
        "etc/passwd": b"root:x:0:0:root:/root:/bin/sh\n",
        "etc/group": b"root:x:0:\n",
    } | files
    entries = [(name, tarfile.DIRTYPE, "", b"") for name in folders.split()]
    entries += [(name, tarfile.REGTYPE, "", content) for name, content in contents.items()]
    entries += [(name, tarfile.SYMTYPE, to, b"") for name, to in (links | {"usr/bin/env": "/bin/busybox"}).items()]
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as layer:
        for name, kind, target, content in entries:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = kind, target, len(content)
            member.mode = 0o1777 if name.endswith("tmp") else 0o644 if name.startswith("etc/") else 0o755
            layer.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def debian_layer(cache, architecture="amd64"):
    """A minimal Debian that trusts what this machine trusts. It is made once, from this machine's own mirror.

    That of another architecture is only unpacked, since its packages' scripts cannot run here.
    """
    require("debootstrap")
    layer = cache / f"debian-{architecture}.tar"
    with (cache / "lock").open("w") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)  # several test processes want it
        if not layer.exists():
            _bootstrap(cache, layer, architecture)
    return layer.read_bytes()


def _bootstrap(cache, layer, architecture):
    ask = ["apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"]
    suite, mirror = min(subprocess.check_output(ask, text=True).splitlines(), key=len).split()
    root = cache / "debian"
    shutil.rmtree(root, ignore_errors=True)
    options = ["--include=ca-certificates"] if architecture == "amd64" else ["--foreign", f"--arch={architecture}"]
    subprocess.run(["debootstrap", "--variant=minbase", *options, suite, root, mirror], check=True, capture_output=True)
    (root / "etc/ssl/certs").mkdir(parents=True, exist_ok=True)
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "etc/ssl/certs")
    left_out = ["--exclude=./dev/*", "--exclude=*.deb", "--exclude=./var/lib/apt/lists/*"]
    subprocess.run(["tar", "-cf", cache / "draft.tar", *left_out, "-C", root, "."], check=True)
    (cache / "draft.tar").rename(layer)
    shutil.rmtree(root)


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _image_config(layer, config):
    rootfs = {"type": "layers", "diff_ids": [_digest(layer)]}
    history = [{"created": "2001-01-01T00:00:00Z"}]
    return json.dumps({"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs, "history": history})


def write_archive(path, layer, config):
    """In the format of `docker save`."""
    index = json.dumps([{"Config": "image.json", "RepoTags": ["localhost/base:1"], "Layers": ["root.tar"]}])
    members = {"root.tar": layer, "image.json": _image_config(layer, config).encode(), "manifest.json": index.encode()}
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


class Registry:
    def __init__(self, host):
        self.host = host

    def push(self, name, layer, config):
        """Tag the image as NAME:1, and return its digest."""
        base, kind = f"http://{self.host}/v2/{name}", "application/vnd.docker.{}".format

        def upload(content, media):
            place = requests.post(f"{base}/blobs/uploads/").headers["Location"]
            requests.put(place, content, params={"digest": _digest(content)}).raise_for_status()
            return {"mediaType": kind(media), "size": len(content), "digest": _digest(content)}

        manifest = {
            "schemaVersion": 2,
            "mediaType": kind("distribution.manifest.v2+json"),
            "config": upload(_image_config(layer, config).encode(), "container.image.v1+json"),
            "layers": [upload(gzip.compress(layer, 1), "image.rootfs.diff.tar.gzip")],
        }
        answer = requests.put(f"{base}/manifests/1", json=manifest, headers={"Content-Type": manifest["mediaType"]})
        return answer.headers["Docker-Content-Digest"]


def free_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()


@contextmanager
def serving(argv, folder, family, address):
    with (folder / "log").open("w") as log, subprocess.Popen(argv, stdout=log, stderr=log) as server:
        try:
            for _ in range(300):
                with socket.socket(family) as probe:
                    if probe.connect_ex(address) == 0 or server.poll() is not None:
                        break
                time.sleep(0.1)
            assert server.poll() is None, (folder / "log").read_text()
            yield
        finally:
            server.terminate()


@contextmanager
def running_registry(folder, *, with_login=False):
    require("docker-registry")
    address = free_address()
    host = f"127.0.0.1:{address[1]}"
    config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(folder)}}, "http": {"addr": host}}
    if with_login:
        require("perl")
        hashing = ["perl", "-e", 'print crypt("secret", q($2b$04$) . "." x 22)']
        (folder / "users").write_text(f"me:{subprocess.check_output(hashing, text=True)}\n")
        config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "users")}}
    (folder / "config.yml").write_text(json.dumps(config))
    with serving(["docker-registry", "serve", folder / "config.yml"], folder, socket.AF_INET, address):
        yield Registry(host)


@contextmanager
def running_dockerd(folder):
    """Yields DOCKER_HOST. The daemon leaves the machine's network as it is."""
    require("dockerd")
    places = [f"--data-root={folder}/data", f"--exec-root={folder}/exec", f"--pidfile={folder}/pid"]
    off = [f"--{name}=false" for name in ("iptables", "ip6tables", "ip-forward", "ip-masq")]
    argv = ["dockerd", f"--host=unix://{folder}/socket", "--bridge=none", *places, *off]
    try:
        with serving(argv, folder, socket.AF_UNIX, f"{folder}/socket"):
            yield f"unix://{folder}/socket"
    finally:
        subprocess.run(["umount", folder / "exec/netns/default"], capture_output=True)
        shutil.rmtree(folder, ignore_errors=True)
