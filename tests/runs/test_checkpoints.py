"""containers/compare_outputs/, on files that the real torch and NumPy write."""

import json

import pytest

from torchkiln.system.assets import CONTAINERS

WRITER = """
import argparse, json, os, pickle, sys, numpy, torch

class Harmful:
    def __reduce__(self):
        return os.mkdir, (sys.argv[1] + "/unpickled",)

def safetensors(tensor, path):
    data = tensor.view(torch.uint8).numpy().tobytes()
    header = json.dumps({"w": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, len(data)]}}).encode()
    open(path, "wb").write(len(header).to_bytes(8, "little") + header + data)

for side in (0, 1):
    os.makedirs(f"{sys.argv[1]}/{side}"), os.chdir(f"{sys.argv[1]}/{side}")
    w = torch.arange(6.0).reshape(2, 3)
    w[1, 2] += side / 4
    alike = torch.arange(6.0).reshape(2, 3)
    alike = alike.t().contiguous().t() if side else torch.cat([torch.rand(2, 3), alike])[2:]
    ring = []
    ring.append(ring)
    rest = {"alike": alike, "nan": torch.tensor([float("nan"), -0.0 if side else 0.0]), "ring": ring}
    rest |= {"options": argparse.Namespace(lr=0.1), "harmful": Harmful(), "empty": torch.zeros(0)}
    torch.save({"w": torch.nn.Parameter(w), **rest}, "zip.pt")
    torch.save({"w": w.half(), **rest}, "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save({"w": w.numpy()}, "numpy.pt")
    torch.save({"steps": torch.tensor(2**60 + side), "w": torch.zeros(2 + side)}, "whole.pt")
    torch.save({"w": torch.tensor([float("nan") if side else 1.0])}, "nan.pt")
    pickle.dump({"w": w.numpy()}, open("plain.pkl", "wb"), protocol=5)
    numpy.savez_compressed("arrays.npz", w=w.numpy(), alike=numpy.asfortranarray(alike) if side else alike.numpy())
    safetensors(w.bfloat16(), "model.safetensors")
    open("cut.pt", "wb").write(open("zip.pt", "rb").read()[: 100 + side])
"""
ONE_ELEMENT = ["zip.pt", "legacy.pt", "numpy.pt", "plain.pkl", "arrays.npz", "model.safetensors"]


@pytest.mark.slow
def test_tensors_are_compared_and_nothing_is_unpickled(real, tmp_path):
    names = [*ONE_ELEMENT, "whole.pt", "nan.pt", "cut.pt"]
    pairs = [[f"{tmp_path}/{side}/{name}" for side in (0, 1)] for name in names]
    for atol in (0, 1):
        (tmp_path / f"{atol}.json").write_text(json.dumps({"pairs": pairs, "rtol": 0, "atol": atol, "ignore": []}))
    script = 'python -c "$1" "$2" && python -B /compare "$2/0.json" && python -B /compare "$2/1.json"'
    bind = f"{CONTAINERS}/compare_outputs:/compare"
    done = real("run", "--image", "cpu", "--bind", bind, "--", "sh", "-c", script, "sh", WRITER, tmp_path)
    exact, lenient = (dict(zip(names, json.loads(line), strict=True)) for line in done.stdout.splitlines())
    for name in ONE_ELEMENT:
        expected = {"name": "w", "how": "1 of 6 elements differ, by up to 0.25", "largest": 0.25}
        assert exact[name].get("differences") == [expected], name
        assert (lenient[name]["differing"], lenient[name]["tolerated"]) == (0, 1)
    steps, shape = lenient["whole.pt"]["differences"]
    assert (steps["name"], shape["how"]) == ("steps", "float32[2] became float32[3]")
    assert "NaN" in lenient["nan.pt"]["differences"][0]["how"]
    assert "unreadable" in lenient["cut.pt"]
    assert not (tmp_path / "unpickled").exists()
