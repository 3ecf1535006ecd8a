"""Small made-up packages."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

VISION = {"2.1.2": "0.16.2", "2.3.1": "0.18.1", "2.4.1": "0.19.1", "2.5.1": "0.20.1", "2.6.0": "0.21.0"}


def wheel(name, version, *, tag="py3-none-any", requires=(), files=None, scripts=None):
    """A wheel's file name and bytes."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    content = files or {f"{module}/__init__.py": f"__version__ = {version!r}\n"}
    content[f"{info}/METADATA"] = "\n".join(metadata) + "\n"
    content[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n"
    if scripts:
        content[f"{info}/entry_points.txt"] = "[console_scripts]\n" + scripts
    content[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*content, f"{info}/RECORD"])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in content.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return f"{module}-{version}-{tag}.whl", buffer.getvalue()


def torch_family(variant, release, python, *, built_for=None, machine="x86_64"):
    """torch and its companions, as PyTorch's index names them. `built_for` makes a mislabelled torch."""
    tag = f"cp{python}-cp{python}-linux_{machine}"
    version, real = f"{release}+{variant}", built_for or variant
    cuda = f"{real[2:-1]}.{real[-1]}" if real.startswith("cu") else None
    hip = f"{real[4:]}.41133" if real.startswith("rocm") else None
    triton = ["pytorch-triton-rocm"] if hip else ["triton"] if cuda else []
    files = {
        "torch/__init__.py": "from . import version\n__version__ = version.__version__\ndef main(): print('ran')\n",
        "torch/version.py": f"__version__ = {version!r}\ncuda = {cuda!r}\nhip = {hip!r}\n",
    }
    yield wheel("torch", version, tag=tag, requires=["filelock", *triton], files=files, scripts="torchrun=torch:main")
    yield wheel("torchvision", f"{VISION[release]}+{variant}", tag=tag, requires=[f"torch=={release}", "numpy"])
    yield wheel("torchaudio", version, tag=tag, requires=[f"torch=={release}"])
    for name in triton:
        yield wheel(name, "3.1.0", tag=tag)


def tarball(files, mode="w:gz"):
    """Text makes a file, and a path makes a link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for path, content in files.items():
            member, data = tarfile.TarInfo(path), b"" if isinstance(content, Path) else content.encode()
            member.size = len(data)
            if isinstance(content, Path):
                member.type, member.linkname = tarfile.SYMTYPE, str(content)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def conda_package(name, version, depends=(), files=None):
    """A conda package's record, file name and bytes."""
    record = {"name": name, "version": version, "build": "0", "build_number": 0, "subdir": "linux-64"}
    record["depends"] = list(depends)
    listed = [
        {"_path": path, "path_type": "softlink" if isinstance(each, Path) else "hardlink"}
        for path, each in (files or {}).items()
    ]
    info = {"info/index.json": json.dumps(record), "info/paths.json": json.dumps({"paths_version": 1, "paths": listed})}
    content = tarball(info | (files or {}), "w:bz2")
    return record, f"{name}-{version}-0.tar.bz2", content
