"""Each site's script against its golden file. UPDATE_GOLDEN=1 rewrites them."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.containers import require
from torchkiln.catalog.flavors import Variant
from torchkiln.cluster.allocation import ResourceRequest
from torchkiln.cluster.script import Work, job_script
from torchkiln.image.manifest import Manifest, TorchBuild
from torchkiln.image.store import OUTPUTS, store_path
from torchkiln.project.request import AllocationRequest
from torchkiln.project.settings import load_settings
from torchkiln.project.sites import find_site
from torchkiln.runtime import apptainer
from torchkiln.runtime.library import quote
from torchkiln.workflows.jobs import plan_job

GOLDEN = Path(__file__).with_name("golden")
TRAIN = ("python", "train.py", "--note", "it's $HOME")

JOBS = {
    "explorer": ("cu126", ResourceRequest(gpu_type="h200", seconds=7200, mem="32G"), Work(), TRAIN),
    "frontera": (
        "cu124",
        ResourceRequest(seconds=7200),
        Work(kind="each"),
        ("python a.py --lr 0.1", "python b.py > 'b out'"),
    ),
    "setonix": (
        "rocm6.4",
        ResourceRequest(gpus=8, nodes=2, account="pawsey1-gpu"),
        Work(kind="distributed"),
        TRAIN[1:],
    ),
    "marbec": ("cu121", ResourceRequest(cpus=16, mem="64G", after=("12",)), Work(watch=("on=1", "cpus=16")), TRAIN),
    "lumi": (
        "rocm6.2",
        ResourceRequest(gpus=2, account="project_1"),
        Work(kind="each"),
        ("python a.py", "python b.py"),
    ),
    "leonardo": (
        "cu126",
        ResourceRequest(account="a", seconds=86400, warn=120, requeue=3, array="0-1"),
        Work(kind="line"),
        ("python a.py", "python b.py"),
    ),
    "perlmutter": ("cu128", ResourceRequest(gpus=4, nodes=2, account="m1_g"), Work(kind="distributed"), TRAIN[1:]),
    "alps": ("cu128", ResourceRequest(gpus=4, account="a", tasks_per_node=0), Work(), TRAIN),
    "generic": (
        "cu121",
        ResourceRequest(extra=(("--comment", 'a "b" #c'), ("-C", "a100"))),
        Work(kind="bench"),
        ("--threads=4",),
    ),
}


def image(variant, site):
    torch = TorchBuild(version="2.8.0", cuda=Variant(variant).cuda, hip=Variant(variant).rocm)
    fields = {"name": variant, "kind": site.format, "variant": variant, "torch": torch, "compress": "gzip", "id": "0"}
    manifest = Manifest.model_construct(
        **fields, flavor=fields["variant"], packages={}, platform=site.platform or "linux-x86_64"
    )
    return OUTPUTS[site.format](store_path(Path("/project/out"), variant, site.format, "0"), manifest)


@pytest.mark.parametrize("site", JOBS)
def test_a_sites_script(project, monkeypatch, site):
    monkeypatch.setenv("PATH", "")  # which hides any Slurm and podman
    monkeypatch.setattr(apptainer, "working_mode", lambda *_: apptainer.Mode(Path("/usr/bin/apptainer")))
    monkeypatch.setenv("SCRATCH", "/scratch1/me")
    monkeypatch.delenv("WORK", raising=False)
    root = Path("/project")
    project = replace(project, root=root, settings=load_settings(root, {"TORCHKILN_CACHE": "/cache"}))
    variant, resources, work, command = JOBS[site]
    images = [image(variant, find_site(project, site))]
    plan = plan_job(project, AllocationRequest(site=site), images, resources, work, command)
    script = job_script(plan.spec, plan.batch, root / "logs/.jobs/lib/HASH.sh")
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / f"{site}.sh").write_text(script)
    assert script == (GOLDEN / f"{site}.sh").read_text()
    assert len(script.splitlines()) <= 40


def test_shellcheck_passes_the_scripts():
    require("shellcheck")
    assert subprocess.run(["shellcheck", *GOLDEN.glob("*.sh")], capture_output=True, text=True).stdout == ""


@given(st.lists(st.binary(max_size=12).filter(lambda word: b"\0" not in word), min_size=1, max_size=4))
def test_any_word_reaches_bash_as_it_is(words):
    line = " ".join(quote(os.fsdecode(word)) for word in words)
    assert "\n" not in line
    assert subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"]).split(b"\0")[:-1] == words
