from datetime import date

import pytest
from packaging.version import Version

from torchkiln.catalog.flavors import FLAVORS, Variant, companion_range, find_flavor, fits_pypi_variant
from torchkiln.catalog.platforms import DEFAULT_PLATFORM
from torchkiln.catalog.target import Target
from torchkiln.lock.auto.flavor import Gpus, rank_flavors
from torchkiln.lock.torch.advice import fitting_flavors
from torchkiln.lock.torch.candidates import Candidate, candidate_sets, known_candidates
from torchkiln.lock.torch.preferences import ordered_for_date
from torchkiln.spec.loader import load_spec
from torchkiln.system.errors import InputError

FLASH = "https://h.example/flash_attn-2.7.4+{}torch2.4cxx11abiFALSE-cp310-cp310-linux_x86_64.whl"


@pytest.fixture
def spec(tmp_path):
    def load(text):
        (tmp_path / "spec").write_text(text)
        return load_spec(tmp_path, tmp_path / "spec")

    return load


@pytest.mark.parametrize(
    ("torch", "vision", "audio"),
    [
        ("1.7.1", "0.8.2", "0.7.2"),
        ("1.10.2", "0.11.3", "0.10.2"),
        ("2.0.1", "0.15.2", "2.0.2"),
        ("2.5.1", "0.20.1", "2.5.1"),
        ("2.13.0", "0.28.0", "2.11.0"),
        ("2.16.0", "0.29.2", "2.11.1"),
    ],
)
def test_companions(torch, vision, audio):
    assert vision in companion_range("torchvision", Version(torch))
    assert audio in companion_range("torchaudio", Version(torch))
    assert "0.19.1" not in companion_range("torchvision", Version(torch))


def test_pypis_torchaudio_is_of_one_variant():
    assert fits_pypi_variant("torchaudio", Version("2.11.0"), Variant("cu130"))
    assert not fits_pypi_variant("torchaudio", Version("2.11.0"), Variant("cu132"))


@pytest.mark.parametrize(
    ("text", "flavor", "best"),
    [
        ("torch", "cu121", ("cu121", "2.5.1", "3.12")),
        ("torch", "rocm", ("rocm7.2", "2.14.1", "3.14")),
        ("torch<2.6", "rocm", ("rocm6.2", "2.5.1", "3.12")),
        ("torchvision==0.17.1", "cu118", ("cu118", "2.2.1", "3.12")),
        ("dependencies: [python=3.8]", "cpu", ("cpu", "2.4.1", "3.8")),
        ('torch==2.1.0; sys_platform=="linux"\ntorch==2.2.0; sys_platform=="darwin"', "cpu", ("cpu", "2.1.0", "3.11")),
    ],
)
def test_the_best_pick(spec, text, flavor, best):
    torch = candidate_sets(known_candidates(FLAVORS[flavor]), spec(text))[0].torch
    assert (torch.variant.name, str(torch.version), torch.python) == best


@pytest.mark.parametrize(
    ("text", "flavor"),
    [
        ("torch==1.12.1+cu113", "cu113"),
        ("torch==2.4.1", "cu121"),
        ("torch==1.4.0", "cu101"),
        ("torch==1.11.0", "cu113"),
        ("torch>=2.2,<3", "cu128"),
        ("dependencies: [pytorch=1.7.0, torchvision=0.8.1, cudatoolkit=11.0]", "cu110"),
        ("dependencies: [pytorch=2.0.1, torchvision=0.15.2a0]", "cu117"),
        ("dependencies: [pytorch=1.12.1, pip: [torch==2.4.1]]", "cu121"),
        (f"torch==2.4.1+cu124\n{FLASH.format('cu12')}", "cu124"),
        (FLASH.format("cu118"), "cu118"),
        ("torch\nnvidia-cuda-runtime-cu12==12.4.127", "cu124"),
        ("dependencies: [pytorch=1.12, cudatoolkit=11.2]", "cu113"),
        ("-i https://download.pytorch.org/whl/rocm6.2\ntorch", "rocm6.2"),
    ],
)
def test_auto_follows_the_file(spec, text, flavor):
    assert rank_flavors(spec(text), Gpus(), None)[0].flavor.name == flavor


@pytest.mark.parametrize(
    ("text", "as_of", "flavor"),
    [
        ("torch>=2", None, "cu128"),
        ("torch>=2.12", None, "cu126"),
        ("torch", date(2024, 2, 15), "cu121"),
        ("torch", date(2020, 3, 1), "cu110"),
        ("torch>=2.6", date(2020, 3, 1), "cu124"),
    ],
)
def test_auto_takes_a_cuda_flavor_where_nothing_names_one(spec, text, as_of, flavor):
    choices = rank_flavors(spec(text), Gpus(), as_of)
    assert choices[0].flavor.name == flavor
    assert {choice.flavor.vendor for choice in choices} == {"nvidia"}


def test_fitting_flavors(spec):
    assert fitting_flavors(spec("torch==2.5.1")) == ["cpu", "cu118", "cu121", "cu124", "rocm"]
    assert fitting_flavors(spec(FLASH.format("cu123"))) == ["cu121", "cu124"]
    twins = 'x==1+pt20cu118; python_version<"3.9"\nx==1+pt24cu121; python_version>="3.9"'
    assert "cu121" in fitting_flavors(spec(twins))


@pytest.mark.parametrize(("name", "hint"), [("cuda121", "did you mean cu121"), ("rocm7.14", "use --flavor rocm")])
def test_refused_flavors(name, hint):
    with pytest.raises(InputError) as caught:
        find_flavor(name)
    assert hint in caught.value.hint


def test_the_target_and_not_the_host_decides_which_wheel_fits():
    tags = ["cp310-cp310-manylinux_2_34_x86_64", "cp310-cp310-linux_x86_64", "cp311-cp311-manylinux1_x86_64"]
    wheels = [f"a-1-{tag}.whl" for tag in tags]
    assert Target(DEFAULT_PLATFORM, "3.10", "2.28").best_wheel(wheels) == wheels[1]
    assert Target(DEFAULT_PLATFORM, "3.10", "2.34").best_wheel(wheels) == wheels[0]
    assert Target(DEFAULT_PLATFORM, "3.12", "2.28").best_wheel(wheels) is None


def test_condas_companion_must_accept_the_very_torch(spec):
    def built(name, version, torches=""):
        return Candidate(name, Version(version), Variant("cpu"), "3.10", build="cpu*", torches=frozenset([torches]))

    listed = [
        built("torch", "1.13.0"),
        built("torchvision", "0.14.1", ">=1.13.1"),
        built("torchvision", "0.14.0", "1.13.*"),
    ]
    assert candidate_sets(listed, spec("torchvision"))[0].companions == (listed[2],)


def test_old_code_gets_a_python_that_the_check_runs_on(spec):
    choices = candidate_sets(known_candidates(FLAVORS["cpu"]), spec("torch"))
    assert ordered_for_date(choices, date(2019, 2, 25))[0].python == "3.7"
