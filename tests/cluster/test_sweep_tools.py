"""submitit, Hydra, Dask and Snakemake, used from inside an image as docs/sweep-tools.md shows them."""

import re
import shutil

import pytest

from tests.support.slurm import UNCHECKED, running_slurm
from tests.support.user import REPOSITORY, User

pytestmark = pytest.mark.thorough
TOOLS = "submitit hydra-core hydra-submitit-launcher dask-jobqueue snakemake snakemake-executor-plugin-slurm"
REQUEUE = """\
import os, pathlib, signal, subprocess, time, submitit

class Counter(submitit.helpers.Checkpointable):
    starts = 0
    def __call__(self):
        self.starts += 1
        if self.starts == 1:
            pathlib.Path("started").touch()
            time.sleep(200)
        return self.starts, os.environ["SLURM_RESTART_COUNT"]

job = submitit.AutoExecutor("requeued").submit(Counter())
while not os.path.exists("started"):
    time.sleep(0.2)
subprocess.run(["scancel", "--signal=USR2", job.job_id], check=True)
while subprocess.check_output(["squeue", "-h", "-j", job.job_id, "-o", "%T"], text=True).strip() != "PENDING":
    time.sleep(0.2)
subprocess.run(["scontrol", "update", f"JobId={job.job_id}", "StartTime=now"], check=True)
print("result", job.result())
"""


@pytest.fixture(scope="module")
def sweeper(tmp_path_factory, torch_index):
    """A user of a cluster with accounting, who has the four tools and the files of the manual's page."""
    with running_slurm(tmp_path_factory.mktemp("accounted"), accounting=True) as conf:
        settings = {"TORCHKILN_TORCH_INDEX": f"{torch_index.url}/whl", "TORCHKILN_COMPILER": "false"}
        user = User(tmp_path_factory.mktemp("tools"), SLURM_CONF=conf, **settings)
        user.write("environment.yml", f"dependencies: [python=3.11, pip: [torch==2.5.1, {TOOLS.replace(' ', ', ')}]]\n")
        user("build", "--flavor", "cpu", "--as-of", "today", "--no-check")
        page = (REPOSITORY / "docs/sweep-tools.md").read_text()
        for name, text in re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", page):
            user.write(name, text)
        user.commands = re.findall(r"(?m)^torchkiln run -- (.*)", page)
        yield user
    shutil.rmtree(user.folder)


def completed(user):
    return sum(job.get("tasks", {job["state"]: 1}).get("COMPLETED", 0) for job in user.json("jobs")["jobs"])


def shown(user, start):
    return next(command for command in user.commands if command.startswith(start)).split()


def test_submitit_from_the_login_node_and_from_a_job(sweeper):
    assert "[4, 9]" in sweeper("run", "--", *shown(sweeper, "python sweep.py")).stdout
    assert "[4, 9]" in sweeper(*UNCHECKED, "--wait", "--", *shown(sweeper, "python sweep.py")).stdout
    assert completed(sweeper) >= 3


def test_submitit_checkpoints_and_requeues(sweeper):
    assert "result (2, '1')" in sweeper("run", "--", "python", "-c", REQUEUE).stdout


def test_hydra(sweeper):
    # This cluster can start a job before Hydra has made the folder for its log.
    sweeper("run", "--", *shown(sweeper, "python app.py"), "+hydra.launcher.additional_parameters.begin=now+5")
    logs = "".join(path.read_text() for path in sweeper.folder.glob("multirun/*/*/.submitit/*/*.out"))
    assert sorted(re.findall(r"training with (\S+)", logs)) == ["0.01", "0.1"]


def test_dask(sweeper):
    assert "[4, 9]" in sweeper("run", "--", *shown(sweeper, "python workers.py")).stdout
    assert [job["name"] for job in sweeper.json("jobs")["jobs"]].count("dask-worker") == 2


def test_snakemake(sweeper):
    sweeper("run", "--", *shown(sweeper, "snakemake"), "--slurm-init-seconds-before-status-checks=3")
    assert [(sweeper.folder / f"runs/{n}.txt").read_text() for n in (2, 3)] == ["4\n", "9\n"]
