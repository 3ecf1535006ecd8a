"""The mounted image answers the calls that programs make on files, and the doctor finds a mount that does not."""

import os

import pytest

from tests.support.conda_tools import conda_create

pytestmark = pytest.mark.slow

CALLS = """
import ctypes, errno, fcntl, mmap, os, sys
path = os.path.realpath(sys.executable)
for mask in (0x7FF, 0xFFF, 0x3FFF):
    assert ctypes.CDLL(None).statx(0, path.encode(), 0, mask, ctypes.create_string_buffer(256)) == 0
with open(path, "rb") as file, open(os.devnull, "wb") as null:
    fd = file.fileno()
    assert mmap.mmap(fd, 0, prot=mmap.PROT_READ)[:4] == os.pread(fd, 4, 0) == b"\\x7fELF"
    assert os.lseek(fd, 0, os.SEEK_HOLE) == os.fstat(fd).st_size
    assert os.sendfile(null.fileno(), fd, 0, 4) == 4
    fcntl.flock(fd, fcntl.LOCK_SH), fcntl.lockf(fd, fcntl.LOCK_SH), os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_WILLNEED)
    assert not os.isatty(fd) and os.access(path, os.X_OK) and os.statvfs(path).f_bsize and os.listxattr(path) == []
assert os.path.basename(path) in os.listdir(os.path.dirname(path))
print("answered")
"""
# A call that hangs cannot be killed, so it is made by a child that holds none of the test's pipes.
WITH_A_LIMIT = 'python -c "$1" >answer 2>&1 & for n in $(seq 200); do [ -s answer ] || sleep 0.1; done; cat answer'


@pytest.mark.parametrize("variables", [{}, {"APPTAINER_WRITABLE_TMPFS": "1"}], ids=["plain", "overlay"])
def test_each_call_is_answered(tiny, tmp_path, variables):
    assert tiny(tmp_path)("run", "--", "sh", "-c", WITH_A_LIMIT, "sh", CALLS, **variables).stdout == "answered\n"


def test_a_long_tmpdir_still_serves_for_sockets(tiny, tmp_path):
    (long := tmp_path / ("a long name" * 9)).mkdir()
    listen = "from multiprocessing.connection import Listener; import os; print(os.path.realpath(Listener().address))"
    assert tiny(tmp_path).python("cpu", listen, TMPDIR=str(long)).startswith(f"{long}/pymp-")


@pytest.mark.thorough
def test_the_doctor_finds_a_sites_runtime_that_never_answers(tiny, tmp_path, toolchain, request):
    me = tiny(tmp_path)
    faulty = conda_create(
        toolchain, request.config.cache.mkdir("faulty-runtime") / "env", "apptainer", "libfuse3=3.18.2"
    )

    def hangs(**variables):
        return me.json("doctor", "--image", "cpu", code=6, **variables)["facts"]["statx_hangs"]

    kernel_asks = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 6)
    assert (hangs(), hangs(PATH=f"{faulty}:{os.environ['PATH']}")) == (False, kernel_asks)
