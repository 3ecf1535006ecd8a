"""The real cpu starter, built once for all of these."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from ipaddress import ip_address
from pathlib import Path

import pytest

from tests.support.conda_tools import conda_create
from tests.support.containers import require
from tests.support.user import REPOSITORY, User
from tests.support.wheels import wheel

pytestmark = pytest.mark.slow

ENVIRONMENT = "import json, os, site; print(json.dumps({**os.environ, 'user_site': site.ENABLE_USER_SITE}))"


@pytest.fixture(scope="session")
def singularity(toolchain, request):
    return conda_create(toolchain, request.config.cache.mkdir("singularityce") / "env", "singularityce") / "singularity"


def plainly(real, runtime, *arguments, **env):
    """`RUNTIME exec IMAGE ...` with no torchkiln, and only the flag that a test host needs."""
    mode = ["--no-privs"] if os.geteuid() == 0 else [] if os.access("/dev/fuse", os.W_OK) else ["--unsquash"]
    return real.shell(runtime, "exec", *mode, *arguments, PATH=f"{os.environ['PATH']}:{runtime.parent}", **env).stdout


def test_the_summary(real):
    for part in ("Built out/cpu.sif", "(CPU only) from conda-forge", "check     passed", "TFLOP/s  correct", "next "):
        assert part in real.built.stdout
    assert "imported numpy, torchaudio, torchvision" in real.built.stdout
    for stage in ("the starter and its locks were copied", "Packing"):
        assert stage in real.built.stderr


def test_building_again_reuses_the_image(real):
    [build] = real.json("build", "--flavor", "cpu", "--no-check", "--offline")["builds"]
    assert (build["reused"], build["check"]) == (True, "unchecked")


def test_inspect(real, toolchain):
    manifest = real.json("inspect", "cpu")
    assert (manifest["torch"]["cuda"], manifest["compress"]) == (None, "gzip")
    assert manifest["packages"] == real.read_lock("cpu").versions
    assert f"torchkiln.id: {manifest['id']}" in real.shell(toolchain / "apptainer", "inspect", "out/cpu.sif").stdout


def test_what_the_image_holds(real):
    script = """
        set -e
        cmp envs/cpu/conda-lock.yml /opt/env/share/torchkiln/lock/conda-lock.yml
        for tool in pip awk curl find grep less ps sed tar g++ make ninja ldd ssh wget; do command -v $tool; done
        test "$(cd /usr/libexec/gcc/*/*/ && echo cc1*)" = "cc1 cc1plus"
        echo 'int main() {}' | g++ -x c++ -flto -fsanitize=address -o /dev/null -
        ls /opt/env/lib/python3.10/site-packages/torch/__pycache__/__init__.*.pyc
        python -c 'import ssl; assert ssl.create_default_context().get_ca_certs()'
        ! grep -rl "$TORCHKILN_CACHE" /opt/env/bin /opt/env/conda-meta /usr/conda-meta /etc
    """
    assert "/usr/bin/g++" in real("run", "--image", "cpu", "--", "bash", "-c", script).stdout


def test_what_research_code_expects_of_a_machine(real, toolchain, tmp_path):
    (tmp_path / "passwd").write_text("")
    script = """
        set -e
        python -c 'import getpass, PIL.ImageFont as f; getpass.getuser(); f.truetype("DejaVuSans.ttf", 12)'
        test "$(hostname)" = "$(uname -n)"
        hostname -I
    """
    start = ("--cleanenv", "--bind", f"{tmp_path}/passwd:/etc/passwd", "out/cpu.sif", "bash", "-c", script)
    for address in plainly(real, toolchain / "apptainer", *start).split():
        assert not ip_address(address).is_loopback
        socket.create_server((address, 0)).close()  # only this host's own addresses can be bound


def test_pip_install_says_to_use_add(real):
    filename, content = wheel("tiny-meter", "1.0")
    (real.folder / filename).write_bytes(content)
    said = real("run", "--image", "cpu", "--", "pip", "install", "--no-index", filename, code=1).stderr
    (real.folder / filename).unlink()
    assert "`torchkiln add PACKAGE`" in said


def test_the_last_line_says_whether_the_project_is_ready(real):
    assert real.built.stdout.splitlines()[-1].startswith("Ready to run")
    code = "import os, helper, numpy.linalg\nopen('ran', 'w')\nos.system('espeak hello')\n"
    files = {"train.py": code, "helper.py": "import yaml\nfrom numpy import gone\n", "plot.py": "from PIL import Image"}
    written = [real.write(name, text) for name, text in files.items()]
    said = real("build", "--flavor", "cpu", "--locked").stdout
    for path in written:
        path.unlink()
    assert "`from numpy import gone` (helper.py:2): ImportError: cannot import name 'gone'" in said
    assert "espeak (train.py:3)" in said
    last = "Not ready to run: an import of train.py, helper.py fails, though those of plot.py work. Next: "
    assert re.fullmatch(f"{last}.* add PyYAML", said.splitlines()[-1])
    assert not (real.folder / "ran").exists()


@pytest.mark.thorough
def test_torch_compile(real):
    found = real.json("doctor", "--image", "cpu", "--compile", CXX="/gone/g++")["findings"]
    assert "compile-works" in [finding["id"] for finding in found]


@pytest.mark.thorough
def test_an_extension_is_compiled_at_run_time_and_its_stale_lock_is_named(real, tmp_path):
    source = '#include <pybind11/pybind11.h>\nPYBIND11_MODULE(one, m) { m.def("f", [] { return 7; }); }'
    (tmp_path / "one.cpp").write_text(source)
    code = f"import torch.utils.cpp_extension as e; print(e.load('one', [{str(tmp_path / 'one.cpp')!r}]).f())"
    assert real.python("cpu", code, TORCH_EXTENSIONS_DIR=str(tmp_path)) == "7"
    (tmp_path / "one/lock").touch()
    assert f"rm {tmp_path}/one/lock" in real("doctor", "--image", "cpu", TORCH_EXTENSIONS_DIR=str(tmp_path)).stdout


TRITONS = """
import os, subprocess
def said(*argv): return subprocess.check_output(argv, text=True)
lines = said("/sbin/ldconfig", "-p").splitlines()
cached = [os.path.dirname(line.split()[-1]) for line in lines if "libcuda.so" in line]
folders_by_version = {
    "2.0": [os.path.dirname(path) for path in said("whereis", "libcuda.so").split()[1:]],
    "2.1": cached,
    "2.2": [os.environ.get("TRITON_LIBCUDA_PATH", "/usr/lib64")],
}
for folders in folders_by_version.values():
    said("gcc", "use.c", *(f"-L{folder}" for folder in folders), "-lcuda")
    said("./a.out")
print(any(os.path.exists(f"{folder}/libcuda.so") for folder in cached), os.environ.get("TRITON_LIBCUDA_PATH"))
"""


@pytest.fixture
def driver(real, tmp_path):
    (tmp_path / "driver.c").write_text("int cuInit(int flags) { return 42; }")
    (tmp_path / "use.c").write_text("int cuInit(int); int main(void) { return cuInit(0) != 42; }")
    build = ["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1", tmp_path / "driver.c"]
    real("run", "--image", "cpu", "--", *build, APPTAINER_BIND=str(tmp_path))
    return tmp_path / "libcuda.so.1"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("folder", "said"), [("/.singularity.d/libs", "True /.singularity.d/libs"), ("/usr/lib64", "False None")]
)
def test_each_triton_can_link_with_the_driver_of_nv_and_of_nvccli(real, driver, folder, said):
    binds = f"{driver.parent},{driver}:{folder}/libcuda.so.1"
    assert real.python("cpu", f"import os; os.chdir({str(driver.parent)!r}){TRITONS}", APPTAINER_BIND=binds) == said


@pytest.mark.thorough
def test_ldconfig_finds_the_folder_that_nvidias_hook_names(real, driver):
    (driver.parent / "00-nvcr-1.conf").write_text(f"{driver.parent}\n")
    binds = f"{driver.parent},{driver.parent}:/etc/ld.so.conf.d"
    assert "libcuda.so.1" in real("run", "--image", "cpu", "--", "ldconfig", "-NXv", APPTAINER_BIND=binds).stdout


@pytest.mark.thorough
def test_a_stock_clang_and_the_images_gcc_find_their_headers(real, tmp_path):
    require("clang")
    (source := tmp_path / "a.cpp").write_text("".join(f"#include <{h}>\n" for h in ("type_traits", "cmath", "crypt.h")))
    # The host's clang is started by the host's own loader, and sees only the image's headers.
    clang, libraries = "/mnt" / Path(shutil.which("clang")).resolve().relative_to("/usr"), "/mnt/lib/x86_64-linux-gnu"
    loader = [f"{libraries}/ld-linux-x86-64.so.2", "--library-path", f"{libraries}:{clang.parents[1]}/lib"]
    stock, binds = [*loader, clang, "-no-canonical-prefixes", "-fintegrated-cc1"], f"{tmp_path},/usr:/mnt"
    for compiler in (stock, ["g++"]):
        listed = real("run", "--image", "cpu", "--", *compiler, "-fsyntax-only", "-H", source, APPTAINER_BIND=binds)
        assert "/type_traits" in listed.stderr


@pytest.mark.parametrize("name", ["apptainer", pytest.param("singularity", marks=pytest.mark.thorough)])
def test_the_host_does_not_leak_in(real, toolchain, request, name):
    runtime = request.getfixturevalue(name) if name == "singularity" else toolchain / name
    host = {"PYTHONPATH": "/x", "SSL_CERT_FILE": "/gone", "LC_ALL": "de_DE", "PIP_CERT": "/etc/hosts", "MINE": "1"}
    host["BASH_FUNC_module%%"] = "() {  eval $LMOD_CMD;\n LC_ALL=x\n}"  # as on any cluster with Lmod
    inside = json.loads(plainly(real, runtime, "out/cpu.sif", "python", "-c", ENVIRONMENT, **host))
    assert host.keys() & inside.keys() - {"BASH_FUNC_module%%"} == {"PIP_CERT", "MINE"}
    assert inside["user_site"] is False
    on_purpose = plainly(real, runtime, "--env", "PYTHONPATH=/y", "out/cpu.sif", "python", "-c", ENVIRONMENT)
    assert json.loads(on_purpose)["PYTHONPATH"] == "/y"


@pytest.mark.thorough
def test_the_doctor_under_singularity(real, singularity):
    found = real.json("doctor", "--image", "cpu", TORCHKILN_RUNTIME=str(singularity))["findings"]
    assert [finding["id"] for finding in found] == ["device-works", "packages-import"]


def test_run_keeps_the_arguments_and_the_exit_code(real):
    words = ["a b", "", "$HOME", "`x`", "'\"", "*", "--help", "--", "two\nlines", "é"]
    code = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(42)"
    assert json.loads(real("run", "--image", "cpu", "--", "python", "-c", code, *words, code=42).stdout) == words


@pytest.mark.thorough
def test_bench_by_hand_then_compare_and_report(real):
    by_hand = real("run", "--image", "cpu", "--", "torchkiln-bench", "--quick", "--threads", "1", "--ranks", "2").stdout
    assert re.search(r"2 x cpu\n  all_reduce .* GB/s +correct", by_hand)
    result = real.json("bench", "--image", "out/cpu.sif", "--processes", "2", "--threads", "2", "--output", "mine.json")
    fp32 = [each for each in result["measurements"] if each["precision"] in ("fp32", "")]
    assert [(each["workload"], len(each["samples_per_process"]), each["correct"]) for each in fp32] == [
        (workload, 2, True) for workload in ("matmul", "backward", "train", "import")
    ]
    compared = real.json("compare", "cpu", "mine.json")
    assert compared["setup"]["threads"] == ["1", "2"]
    assert compared["rows"][0]["ratio"] == pytest.approx(
        min(fp32[0]["samples_s"]) / compared["rows"][0]["a"]["quiet_s"]
    )
    real("report")
    assert "device-works" in (real.folder / "results/report.html").read_text()


STEPS = """
import os, time

def nap(device):
    assert device == "cpu"
    assert (os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"], os.environ.get("HIPBLASLT_ALLOW_TF32")) == ("1", None)
    time.sleep(0.02)

def broken():
    raise ValueError("no data")
"""


@pytest.mark.thorough
def test_the_users_own_step_is_a_workload(real):
    real.write("steps.py", STEPS)
    asked = ("bench", "--quick", "--env=TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1", "--output", "step.json", "--step")
    [row] = [each for each in real.json(*asked, "steps:nap")["measurements"] if each["workload"] == "steps:nap"]
    assert min(row["samples_s"]) >= 0.02
    compared = real.json("compare", "step.json", "step.json")["rows"]
    assert [each["ratio"] for each in compared if each["workload"] == "steps:nap"] == [1]


@pytest.mark.thorough
def test_a_step_that_fails_is_named_with_its_line(real):
    real.write("steps.py", STEPS)
    assert "no data (steps.py:10)" in real("bench", "--quick", "--step", "steps:broken", code=4).stderr


@pytest.mark.thorough
def test_every_workload_is_right_in_every_precision(real):
    code = (
        "import torch; from bench import precisions as p, workloads as w\n"
        "for f in (p.FP32, p.TF32, p.FP16, p.BF16):\n"
        "    f.switch_on(torch)\n"
        "    for each in w.COMPUTING:\n"
        "        print(0 < each.prepare(torch, 256, 'cpu', getattr(torch, f.dtype)).error() < f.tolerance)\n"
        "print(w.HOST_TO_DEVICE.prepare(torch, 4096, 'cpu', torch.float32).error() == 0)"
    )
    assert real.python("cpu", code, APPTAINERENV_PYTHONPATH="/opt/env/share/torchkiln").split() == ["True"] * 13


@pytest.mark.parametrize(("device", "cause"), [("cuda", "CPU only"), ("mps", "not available")])
@pytest.mark.thorough
def test_a_named_device_that_is_missing_is_an_error(real, device, cause):
    done = real("bench", "--image", "cpu", "--device", device, code=6)
    assert cause in done.stderr
    assert not done.stdout


@pytest.mark.thorough
def test_a_wrong_product_is_caught(real):
    fault = "import torch; right = torch.matmul; torch.matmul = lambda a, b, out: right(a, b, out=out).mul_(1.001)"
    folder = real.write("faulty/sitecustomize.py", fault).parent
    asked = ("bench", "--image", "cpu", "--quick", "--output", "wrong.json")
    assert re.search("matmul .* WRONG", real(*asked, code=6, APPTAINERENV_PYTHONPATH=str(folder)).stdout)


def test_a_host_that_blocks_user_namespaces_keeps_the_image(real):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-r", "true"]).returncode:
        pytest.skip("needs unshare")
    # The limit is set inside a new namespace, so the machine itself is not changed.
    block = 'echo 1 > /proc/sys/user/max_user_namespaces && exec unshare --map-user=1000 --map-group=1000 "$@"'
    done = real.shell("unshare", "-r", "sh", "-c", block, "sh", *real.program, "build", "--flavor", "cpu")
    assert "unchecked: this host cannot run containers" in done.stdout
    assert "--format env" in done.stdout


@pytest.mark.thorough
def test_an_unprivileged_user_can_run_it(real, toolchain):
    if os.geteuid() != 0:
        assert real.python("cpu", "import os; print(os.getuid())") == str(os.getuid())
        return
    # This user can enter neither root's home nor pytest's folders, so everything is put where they can.
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        nobody = User(home, HOME=home, TORCHKILN_CACHE=home / "cache", PYTHONPATH=home / "site")
        conda_create(toolchain, home / "python", f"python={sys.version_info.major}.{sys.version_info.minor}")
        nobody.shell(
            sys.executable, "-m", "uv", "pip", "install", "-q", "--system-certs", "--target", home / "site", REPOSITORY
        )
        shutil.copy(real.folder / "out/cpu.sif", home)
        nobody.shell("chown", "-R", "nobody:", home)
        become = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        nobody.program = [*become, home / "python/bin/python", "-m", "torchkiln"]
        assert (
            nobody.python("cpu.sif", "import os, torch; print(os.getuid(), torch.ones(2).sum().item())") == "65534 2.0"
        )
