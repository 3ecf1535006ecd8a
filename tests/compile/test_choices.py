"""What is decided before anything is compiled: the GPUs, the need for CUDA, the arguments and the number of jobs."""

from datetime import date
from types import SimpleNamespace

import pytest
from packaging.version import Version

from torchkiln.catalog.flavors import Variant
from torchkiln.catalog.gpu_architectures import can_compile, default_targets, parse_targets, runs_on
from torchkiln.image.compile.diagnosis import first_error
from torchkiln.image.compile.driver import for_gcc, for_nvcc
from torchkiln.lock.builds.requirements import _cutoff_date
from torchkiln.lock.builds.survey import survey
from torchkiln.lock.model import PipPackage
from torchkiln.net.index import Link
from torchkiln.system.errors import InputError
from torchkiln.system.limits import compiler_jobs
from torchkiln.workflows.gpu_targets import asked_targets


@pytest.mark.parametrize(
    ("written", "targets"),
    [
        ("sm_90,sm_80", "sm_80 sm_90"),
        ("8.0;9.0+PTX", "sm_80 sm_90+PTX"),
        (" A100, h200 ,80", "sm_80 sm_90"),
        ("9.0a 12.0", "sm_90a sm_120"),
        ("sm_86,compute_86", "sm_86+PTX"),
        ("mi250x,GFX90A", "gfx90a"),
    ],
)
def test_gpus_as_people_name_them(written, targets):
    assert parse_targets(written, "--gpu-arch") == tuple(targets.split())


@pytest.mark.parametrize(
    ("written", "variant", "words"),
    [
        ("sm_81", "cu121", "no GPU that is known"),
        ("$(reboot)", "cu121", "no GPU that is known"),
        ("b200", "cu121", "cannot compile for sm_100"),
        ("v100", "cu130", "cannot compile for sm_70"),
        ("gfx90a", "cu121", "cannot compile for gfx90a"),
        ("a100", "rocm6.2", "cannot compile for sm_80"),
    ],
)
def test_a_gpu_that_the_flavor_cannot_compile_for(written, variant, words):
    with pytest.raises(InputError, match=words):
        asked_targets(written, Variant(variant))


@pytest.mark.parametrize(
    ("code", "runs", "fails"),
    [
        ("sm_80", "sm_80 sm_86 sm_89", "sm_75 sm_90 gfx90a"),
        ("sm_86", "sm_89", "sm_80"),
        ("compute_80", "sm_80 sm_90 sm_120", "sm_75"),
        ("sm_100", "sm_103", "sm_120 sm_90"),
        ("sm_90a", "sm_90", "sm_100"),
        ("gfx90a", "gfx90a", "gfx942 sm_90"),
    ],
)
def test_which_code_runs_where(code, runs, fails):
    assert [gpu for gpu in f"{runs} {fails}".split() if runs_on([code], gpu)] == runs.split()


def test_the_usual_gpus_end_with_ptx():
    assert default_targets(Variant("cu121"), Version("2.4.1")) == ("sm_70", "sm_80", "sm_90+PTX")


@pytest.mark.parametrize(
    ("files", "compiles", "cuda"),
    [
        ({"setup.py": "setup(py_modules=['a'])"}, False, "no"),
        ({"setup.py": "setup(ext_modules=[CppExtension('a', ['a.cpp'])])", "a.cpp": ""}, True, "no"),
        ({"setup.py": "setup(ext_modules=[CUDAExtension('a', ['a.cu'])])", "a.cu": ""}, True, "required"),
        ({"setup.py": "if gpu:\n    e = CUDAExtension('a', ['a.cu'])", "a.cu": ""}, True, "optional"),
        ({"CMakeLists.txt": "project(a CUDA)", "a.cu": ""}, True, "optional"),
        ({"setup.py": "setup(description='no CUDA', ext_modules=[Extension('a', ['a.c'])])", "a.c": ""}, True, "no"),
    ],
)
def test_the_source_tells_whether_it_needs_cuda(tmp_path, files, compiles, cuda):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    found = survey(tmp_path, "unheard-of")
    assert (found.compiles, found.cuda) == (compiles, cuda)


@pytest.mark.parametrize(
    ("own", "targets", "codes"),
    [
        ([], ["sm_80+PTX"], ["sm_80", "compute_80"]),
        (["-gencode", "arch=compute_70,code=sm_70", "--threads", "4"], ["sm_86"], ["sm_86"]),
        (["-gencode=arch=compute_80,code=sm_80"], ["sm_70", "sm_90"], ["sm_90"]),
        (["-arch=sm_90a"], ["sm_90"], ["sm_90a"]),
    ],
)
def test_the_chosen_gpus_replace_a_packages_own_list(own, targets, codes):
    arguments = for_nvcc(["-c", "a.cu", *own], targets, {})
    assert [word.rpartition("code=")[2] for word in arguments if "code=" in word] == codes
    assert "--threads" not in arguments


def test_a_search_path_for_libraries_names_the_image():
    arguments = for_gcc(["-L/work/opt/env/lib", "-Wl,-rpath,/work/opt/env/lib"], {"/work": ""})
    assert arguments[:2] == ["-L/work/opt/env/lib", "-Wl,-rpath,/opt/env/lib"]


def test_parallel_jobs_follow_the_jobs_memory():
    job = {"SLURM_JOB_ID": "7", "SLURM_MEM_PER_NODE": "2048"}
    assert compiler_jobs(job, 64, 1 << 30) == 2
    assert compiler_jobs(job, 64, 5 << 30) == 1
    assert compiler_jobs(job | {"MAX_JOBS": "9"}, 64, 5 << 30) == 9


@pytest.mark.parametrize(
    ("error", "hint"),
    [
        ("a.cu:3:10: fatal error: THC/THC.h: No such file or directory", "another torch"),
        ("a.cu:3:10: fatal error: glm/glm.hpp: No such file or directory", "git submodule"),
        ("g++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS=1"),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_35'", "--gpu-arch"),
    ],
)
def test_the_first_compiler_error_is_the_one_shown(error, hint):
    log = f"a.h:1:1: warning: unused\n[1/2] g++ -Werror=format\n{error}\n" + "\n" * 9 + "RuntimeError: Error compiling"
    excerpt, remedy = first_error(log)
    assert excerpt == error
    assert hint in remedy


def test_an_error_of_the_setup_script_is_shown_and_not_uvs_echo():
    error = "error: HTTP Error 404: a source build may not use the network"
    excerpt, remedy = first_error(
        f"running bdist_wheel\n{error}\nerror: Failed to build `/a`\n  cause: exit status 1\n"
    )
    assert excerpt == error
    assert "it downloads something" in remedy


@pytest.mark.parametrize(("variant", "known"), [("cu128", [101]), ("cu129", [101, 103]), ("cu130", [103, 110])])
def test_nvccs_targets_have_gaps(variant, known):
    assert [number for number in (101, 103, 110) if can_compile(Variant(variant), f"sm_{number}")] == known


def test_an_old_source_gets_a_setuptools_that_uv_can_call():
    link = Link("termcolor-1.1.0.tar.gz", "", uploaded=date(2011, 1, 13))
    package = PipPackage(name="termcolor", version="1.1.0", filename=link.filename, index="pypi")
    lock, others = SimpleNamespace(python_series="3.7"), SimpleNamespace(files_of=lambda name: [link])
    assert _cutoff_date(lock, package, others, with_torch=False) == date(2019, 4, 6)
