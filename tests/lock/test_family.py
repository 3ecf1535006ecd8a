"""Triton and the extensions, on pages that are laid out as PyTorch's are."""

from datetime import date

import pytest
from packaging.version import Version

from tests.support.wheels import torch_family, wheel
from torchkiln.catalog.flavors import Variant
from torchkiln.lock.torch.family import lacking_wheels, with_release_dates
from torchkiln.net.index import Link

COPIED, RELEASED = date(2026, 4, 1), date(2023, 5, 23)


def links(folder, name, versions, uploaded=None):
    files = (f"{name}-{version}-py3-none-any.whl" for version in versions.split())
    return [Link(file, f"https://example.org/{folder}/{file}", uploaded=uploaded) for file in files]


@pytest.mark.parametrize(
    ("name", "torch", "variant", "folder", "added"),
    [
        ("xformers", "2.0.1", "cu118", "cu118", "1"),
        ("xformers", "2.1.2", "cu118", "cu118", ""),  # PyPI's are for CUDA 12
        ("xformers", "2.4.1", "rocm6.1", "rocm6.1", ""),
        ("xformers", "2.4.1", "cu124", "whl", "1 3"),
        ("torchtext", "2.3.1", "rocm6.0", "whl", "1 3"),
        ("pytorch-triton", "2.4.1", "cu121", "whl", ""),
    ],
)
def test_which_of_pypis_releases_complete_a_page(name, torch, variant, folder, added):
    page, on_pypi = links(folder, "x", "2+local"), links("pypi", "x", "1 2 3")
    assert lacking_wheels(name, page, on_pypi, Version(torch), Variant(variant)) == links("pypi", "x", added)


@pytest.mark.parametrize(("name", "dates"), [("xformers", [RELEASED, COPIED]), ("triton", [None, None])])
def test_a_page_is_dated_by_pypi(name, dates):
    page = links("cu118", name, "1+cu118 2+cu118", COPIED)
    on_pypi = links("pypi", name, "1", RELEASED) + links("pypi", name, "1", COPIED)
    assert [link.uploaded for link in with_release_dates(name, page, on_pypi, Variant("cu118"))] == dates


@pytest.mark.slow
def test_each_release_is_locked_from_the_index_that_has_it(user, server):
    for made in (*torch_family("cu121", "2.1.2", 311), wheel("torchtext", "0.6.0")):
        server.publish("/whl/cu121", *made)
    for wanted, index in (("0.5.0", "pypi"), ("0.6.0", "pytorch")):
        user.write("requirements.txt", f"torch\ntorchtext=={wanted}\n")
        user("lock", "--flavor=cu121", TORCHKILN_TORCH_INDEX=f"{server.url}/whl")
        assert [each.index for each in user.read_lock("cu121").record.pip if each.name == "torchtext"] == [index]
