"""The lines are in the forms that NCCL's and aws-ofi-nccl's sources print. None was taken from a real run."""

import pytest

from bench import network
from bench.all_reduce import transport


@pytest.mark.parametrize(
    ("printed", "named"),
    [
        ("NCCL INFO NET/Socket : Using [0]eth0\nNCCL INFO Using network Socket\n", "TCP"),
        ("NCCL INFO NET/Socket : Using [0]ib0\nNCCL INFO Using network IB\n", "InfiniBand"),
        ("NCCL INFO Using network IB\nNCCL INFO 0[0] -> 4[0] [send] via NET/IB/0/GDRDMA", "InfiniBand, GPUDirect"),
        ("NET/OFI Selected Provider is cxi (found 4 nics)\nNCCL INFO Using network AWS Libfabric\n", "libfabric cxi"),
        ("NET/OFI Selected provider is tcp;ofi_rxm\nUsing network Libfabric\n", "TCP (libfabric tcp;ofi_rxm)"),
        ("", "unknown"),
    ],
)
def test_the_transport(printed, named):
    assert transport("nccl", printed, 2) == named


def test_slingshot_is_known_by_its_device(tmp_path):
    assert not network.gather(tmp_path)["slingshot"]
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/cxi0").touch()
    found = network.gather(tmp_path)
    assert (found["slingshot"], found["infiniband"], found["fabric"]["plugin"]) == (True, False, False)
