import pytest

from torchkiln.project.settings import load_settings
from torchkiln.system.errors import InputError


def test_the_environment_wins_over_the_file_and_the_file_over_the_default(tmp_path):
    text = 'Out-Dir = "images"\r\ncompress = "zstd"  # fast\r\nCOMPILER = false\r\nflavor = ["cpu", "cu121"]\r\n'
    (tmp_path / "torchkiln.toml").write_bytes(text.encode("utf-16"))
    settings = load_settings(tmp_path, {"TORCHKILN_COMPRESS": "GZIP"})
    assert (settings.out_dir, settings.envs_dir) == (tmp_path / "images", tmp_path / "envs")
    assert (settings.compress, settings.compiler, settings.flavor) == ("gzip", False, "cpu,cu121")


def test_a_path_in_the_file_may_have_variables(tmp_path):
    (tmp_path / "torchkiln.toml").write_text('cache = "$SCRATCH/${USER}/tk"')
    assert str(load_settings(tmp_path, {"SCRATCH": "/big", "USER": "me"}).cache) == "/big/me/tk"


@pytest.mark.parametrize(
    ("line", "cause", "hint"),
    [
        ("compiller = true", "unknown setting 'compiller'", "did you mean compiler"),
        ('compress = "xz"', "'xz' is not a valid compress", "gzip, zstd"),
        ("jobs = -1", "not a valid jobs", "whole number"),
        ("cache = /scratch", "broken TOML", "quotes"),
        ('cache = "$SCRATCH/tk"', "not a valid cache", "export SCRATCH"),
        ("[cache]", "takes a single value", "cache = "),
    ],
)
def test_bad_settings(tmp_path, line, cause, hint):
    (tmp_path / "torchkiln.toml").write_text(f"# mine\n{line}\n")
    with pytest.raises(InputError, match=rf"{cause}.* \(torchkiln.toml:2\)") as caught:
        load_settings(tmp_path, {})
    assert hint in caught.value.hint
