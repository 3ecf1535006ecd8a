"""Ids and keys follow from inputs and format numbers, and the same numbers always give the same bytes."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.released import RELEASED
from tests.support.user import REPOSITORY
from torchkiln.image import plan as plans
from torchkiln.image.assemble import assemble
from torchkiln.image.base.custom import Base
from torchkiln.image.outputs.env import PlainEnvironment
from torchkiln.image.outputs.sif import SifImage
from torchkiln.image.packages.layers import LayerMaker, LayerSource
from torchkiln.image.packages.shipped import BASE_LOCK, read_folder
from torchkiln.image.plan import BuildPlan, compressor_of
from torchkiln.lock.store import read_lock
from torchkiln.project.settings import load_settings
from torchkiln.system.assets import CONTAINERS, STARTER
from torchkiln.system.files import fingerprint, sha256_file

GOLDEN = Path(__file__).with_name("golden.json")
SHIPPED = read_folder(CONTAINERS / "first-release/base", BASE_LOCK) | {
    ".singularity.d/runscript": b"#!/bin/sh\n",
    "opt/env/share/torchkiln/bench/fixed.py": b"VALUES = {1, None}\n",
}


@pytest.fixture
def plan(tmp_path, project):
    lock = read_lock(RELEASED / "project/envs/cpu", "envs/cpu")
    return BuildPlan(
        compressor=compressor_of(project, "gzip", offline=True),
        name="cpu",
        lock=lock,
        output=SifImage,
        out_dir=tmp_path,
        compiler=False,
        version="0",
        shipped=SHIPPED,
    )


@pytest.mark.slow
@pytest.mark.thorough
def test_the_bytes_change_only_with_a_format_number(project, plan, torch_index, tmp_path):
    """UPDATE_GOLDEN=1 adds the digests for new numbers. Those of old numbers are never replaced."""
    environ = os.environ | {"TORCHKILN_TORCH_INDEX": f"{torch_index.url}/whl"}
    project = replace(project, settings=load_settings(project.root, environ))
    (work := tmp_path / "work").mkdir()
    assembly = assemble(project, plan, work, offline=False, cached=False)
    SifImage.write(project, assembly, plan.path)
    # The toolchain's compressor is an input, so a new one needs new rows but no new number.
    layers = f"layer format {plans.LAYER_FORMAT}, compressor {plan.compressor[:12]}"
    found = {
        layers: fingerprint([[layer.file.name, sha256_file(layer.file)] for layer in assembly.tree.layers[:-1]]),
        f"image format {plans.IMAGE_FORMAT}, {layers}": sha256_file(plan.path),
    }
    golden = json.loads(GOLDEN.read_text())
    if os.environ.get("UPDATE_GOLDEN"):
        golden |= found | golden
        GOLDEN.write_text(json.dumps(golden, indent=2) + "\n")
    assert {name: golden.get(name) for name in found} == found, "raise the number in image/plan.py"


@pytest.mark.parametrize(
    "change",
    [
        {"name": "other"},
        {"lock": read_lock(STARTER / "cpu", "envs/cpu")},
        {"output": PlainEnvironment},
        {"compress": "zstd"},
        {"compiler": True},
        {"base": Base("base.sif", "identity")},
        {"version": "1"},
        {"build_variables": {"TORCH_CUDA_ARCH_LIST": "8.0"}},
        {"shipped": SHIPPED | {".singularity.d/runscript": b"#!/bin/bash\n"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_input_changes_the_id(plan, change):
    assert replace(plan, **change).inputs.id != plan.inputs.id == replace(plan, out_dir=Path("/moved")).inputs.id


def test_what_a_layers_key_follows(project, plan):
    def key(inputs="a", needs_python=True, **change):
        maker = LayerMaker(
            project=project,
            plan=replace(plan, **change),
            codec=None,
            compressors=None,
            work=Path(),
            store=Path(),
            offline=True,
        )
        return maker.file_of(LayerSource(name="a", inputs=inputs, install=None, needs_python=needs_python))

    other_python = read_lock(RELEASED / "project/envs/vendored", "envs/vendored")
    assert len({key(), key("b"), key(compress="zstd"), key(lock=other_python)}) == 4
    assert key() == key(version="1", name="other", output=PlainEnvironment, shipped={})
    assert key(needs_python=False) == key(needs_python=False, lock=other_python)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_comment_in_every_source_file_changes_no_key_and_no_byte(user, tmp_path):
    user.copy(RELEASED / "project")
    user("build", "--flavor", "cpu", "--no-check")
    before = sha256_file(user.folder / "out/cpu.sif")
    shutil.rmtree(user.folder / "out")
    for name in ("src", "bench", "containers", "envs"):
        shutil.copytree(REPOSITORY / name, tmp_path / "edited" / name)
    for path in (tmp_path / "edited/src").rglob("*.py"):
        path.write_text(f"# A comment.\n{path.read_text()}")
    start = (
        f"import sys; sys.path.insert(0, {str(tmp_path / 'edited/src')!r}); from torchkiln.__main__ import main; main()"
    )
    user.program = [user.program[0], "-c", start]
    reused, _, total = user("build", "--flavor", "cpu", "--no-check").stderr.partition(" packages are")[0].split()[-3:]
    assert (reused, sha256_file(user.folder / "out/cpu.sif")) == (total, before)
