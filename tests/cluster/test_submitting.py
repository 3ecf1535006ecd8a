"""What is checked and recorded at submission. Slurm's own --clusters needs a database, so scripts stand in for it."""

import os

import pytest

from torchkiln.cluster.allocation import ResourceRequest, allocate
from torchkiln.cluster.command_list import read_commands
from torchkiln.cluster.models import HubRepository, incomplete_models
from torchkiln.project.sites import find_site
from torchkiln.system.errors import InputError


@pytest.mark.parametrize(
    "line",
    [
        *("python a.py\\", "python a.py \\", "for n in 1 2; do", "done", "python a.py |", "python a.py &&", "echo 'a"),
        *("cd sub", "export A=1; cd sub", "A=1", "module load cuda", "conda activate x", "python a.py &", "cat <<END"),
    ],
)
def test_a_line_that_is_not_a_whole_command_is_refused(tmp_path, line):
    (tmp_path / "sweep").write_text(f"python ok.py\n{line}\npython b.py\n")
    with pytest.raises(InputError, match=r"\(sweep:2\)"):
        read_commands(tmp_path / "sweep", "sweep")


def test_whole_commands_are_taken(tmp_path):
    lines = [
        "python a.py # was: \\",
        "cd sub && python a.py",
        "A=1 python a.py",
        "for n in 1; do x $n; done",
        "x # it's",
    ]
    lines += ["python a.py 2>&1", "echo $'a\\'b'", "(cd sub; x) & wait"]
    (tmp_path / "sweep").write_text("\n".join(lines))
    assert read_commands(tmp_path / "sweep", "sweep") == lines


def script_for_sweep(user, text, **options):
    user.write("image/.singularity.d/runscript", "")
    user.write("sweep", text)
    return user("submit", "--image", "image", "--script-only", "--each", "sweep", **options)


@pytest.mark.parametrize(
    ("odd", "name"), [("\xa0", "no-break space"), ("\u200b", "zero width space"), ("\x1b[0m", "U+001B")]
)
def test_an_invisible_character_in_a_command_is_refused_unless_it_is_quoted(user, odd, name):
    done = script_for_sweep(user, f"# from{odd}a page\npython\ta.py 'é{odd}' # {odd}\npython{odd}b.py\n", code=2)
    assert f"({name}) as part of a word (sweep:3)" in done.stderr


def test_a_sweep_is_read_alike_in_an_ascii_locale(user):
    line = 'python a.py --name "Zoë"\n'
    in_ascii = script_for_sweep(user, line, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert in_ascii.stdout.splitlines()[-2:] == script_for_sweep(user, line).stdout.splitlines()[-2:]


def stand_in(user, **scripts):
    for name, body in scripts.items():
        user.write(f"bin/{name}", f'#!/bin/sh\necho "{name} $*" >> asked\n{body}\n').chmod(0o755)
    user.env["PATH"] = f"{user.folder}/bin:{os.environ['PATH']}"


def test_a_job_on_another_cluster_is_followed_there(user):
    stand_in(user, sbatch="echo '123;other'", squeue="echo '123|RUNNING|None'", scancel="", scontrol="", sinfo="")
    user.write("image/.singularity.d/runscript", "")
    user("submit", "--image", "image", "--no-check", "--sbatch=--clusters=other", "--", "true")
    [job] = user.json("jobs", "--cancel", "123")["jobs"]
    assert (job["cluster"], job["state"]) == ("other", "RUNNING")
    asked = (user.folder / "asked").read_text()
    assert "scancel --clusters=other 123" in asked
    assert "squeue --clusters=other" in asked


def test_an_option_for_sbatch_may_have_the_name_of_one_of_ours(user):
    user.write("image/.singularity.d/runscript", "")
    script = user("submit", "--image", "image", "--script-only", "--sbatch=--requeue", "--", "true").stdout
    assert "\n#SBATCH --requeue\n" in script


def test_a_site_is_known_by_slurms_name_for_it(user, project):
    stand_in(user, scontrol="echo 'ClusterName             = lumi'")
    assert user.json("flavors")["site"] == "lumi"
    job = allocate(find_site(project, "lumi"), ResourceRequest(gpu_type="mi250x"), wants_gpu=True)
    assert dict(job.options)["--gpus-per-node"] == "mi250:1"


def test_a_model_whose_download_was_cut_is_named(user):
    models = user.folder / "models"
    user.write(HubRepository(kind="model", name="lab/cut", commit="0" * 40).unfinished_mark(models / "hub"), "")
    for name in ("other/blobs/ab.incomplete", "whole/blobs/ab.1.incomplete", "whole/blobs/ab"):
        user.write(f"models/hub/models--lab--{name}", "")
    assert incomplete_models(models / "hub") == ["lab/cut", "lab/other"]
    user.write("image/.singularity.d/runscript", "")
    said = user("submit", "--image", "image", "--script-only", "--", "true", TORCHKILN_MODELS_DIR=str(models)).stderr
    assert "the model lab/cut is incomplete" in said
