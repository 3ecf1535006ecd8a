"""`run`, a wrapper, a kernel, `shell` and a job give a program the same mounts and variables, but for one table."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.user import REPOSITORY
from torchkiln.cluster.jobs import Job
from torchkiln.cluster.script import job_script
from torchkiln.runtime.run_spec import RunSpec

pytestmark = pytest.mark.slow

SECRET = "s3cr3t-value"
NODE_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "MIOPEN_USER_DB_PATH")
ON_A_NODE = {*NODE_CACHES, "MIOPEN_CUSTOM_CACHE_DIR", "HF_HUB_OFFLINE"}
# Each way's own variables, and the patterns of its own mounts.
DIFFERENCES = {
    "wrapper": (set(), [r"/wrappers$"]),
    "kernel": (ON_A_NODE, [r"/torchkiln-\d+-7$", r"/connection$"]),
    "shell": (ON_A_NODE, [r"/torchkiln-\d+-7$"]),
    "job": (
        {"TORCHKILN_RUN", "TORCHKILN_BUILD", "TORCHKILN_COMMIT", "TORCHKILN_WATCH", "TORCHKILN_PROBE"}
        | ON_A_NODE
        | {"TORCHKILN_TASK", "SPT_NOENV", "PYTHONUSERBASE", "PYTHONNOUSERSITE"},
        [r"/torchkiln-\d+-7$", r"/ipykernel_launcher.py$", r"/snapshots/\w+/python$", r"/watch-\w+$"],
    ),
}
# The shells on the way set these, and Apptainer names its mounts and the image's file.
INCIDENTAL = re.compile(r"_|SHLVL|OLDPWD|PYTEST_.*|(APPTAINER|SINGULARITY)_(BIND|CONTAINER|NAME)")
LOOK = """import json, os
mounts = [line.split()[4] for line in open("/proc/self/mountinfo")]
print(json.dumps({"env": dict(os.environ), "mounts": mounts}))
"""


@pytest.fixture(scope="module")
def me(tiny, far_away):
    """Their site, their settings and their shell each add a folder and a variable, and they have downloaded a model."""
    user = tiny(far_away / "project")
    for name in ("site", "data", "cache", "linked", "connection"):
        (far_away / name).mkdir()
    (user.folder / "link").symlink_to(far_away / "linked")
    user.write(far_away / "models/.torchkiln", "")
    site = f'[sites.mine]\nbinds = ["{far_away}/site:/site:ro"]\nenv = {{ OF_THE_SITE = "a $(b)" }}\n'
    user.write("torchkiln.toml", f'site = "mine"\nbinds = ["../data"]\nmodels_dir = "{far_away}/models"\n{site}')
    user.write("ipykernel_launcher.py", LOOK)
    # These stand for a Slurm that has started the job on this machine.
    user.write(far_away / "bin/srun", '#!/bin/bash\necho "$@" >>srun-arguments\nexec "${@: -3}"\n').chmod(0o755)
    user.write(far_away / "bin/sbatch", "#!/bin/sh\necho 7\n").chmod(0o755)
    user.env |= {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "here", "PATH": f"{far_away}/bin:{os.environ['PATH']}"}
    user.env |= {"XDG_CACHE_HOME": f"{far_away}/cache", "JUPYTER_DATA_DIR": f"{far_away}/jupyter", "name": "mine"}
    return user


def seen_through(me, way, **env):
    flags, look = ("--env", f"TOKEN={SECRET}"), ("--", "python", "ipykernel_launcher.py")
    if way == "wrapper":
        me("wrap", *flags, "--output", "../wrappers")
        done = me.shell("../wrappers/bin/python", look[-1], **env)
    elif way == "kernel":
        argv = json.loads(Path(me.json("kernel", *flags)["path"], "kernel.json").read_text())["argv"]
        done = me.shell(*argv[:-1], me.folder.parent / "connection/kernel.json", **env)
    elif way == "job":
        done = me.shell("bash", me.json("submit", "--no-check", *flags, *look)["script"], **env)
    else:
        done = me(way, *flags, *look, **env)
    return json.loads(done.stdout.splitlines()[0])


@pytest.fixture(scope="module")
def under_run(me):
    return seen_through(me, "run")


def test_what_run_gives(under_run, far_away):
    folders = {f"{far_away}/{name}" for name in ("project", "data", "cache", "linked", "models")}
    assert folders | {"/site"} <= set(under_run["mounts"])
    given = {"TOKEN": SECRET, "OF_THE_SITE": "a $(b)", "HF_HUB_CACHE": f"{far_away}/models/hub", "name": "mine"}
    assert given.items() <= under_run["env"].items()
    assert [name for name in under_run["env"] if "KILN_" in name.upper() and not name.startswith("TORCHKILN_")] == []


@pytest.mark.parametrize("way", DIFFERENCES)
def test_another_way_differs_only_as_listed(me, under_run, way):
    seen, (variables, mounts) = seen_through(me, way), DIFFERENCES[way]
    different = {name for name, _ in seen["env"].items() ^ under_run["env"].items() if not INCIDENTAL.fullmatch(name)}
    assert different == variables | ({"PATH"} if way == "job" else set())  # a job's PATH ends with its `scontrol`
    own = set(seen["mounts"]) ^ set(under_run["mounts"])
    assert len(own) == len(mounts)
    assert all(re.search("|".join(mounts), mount) for mount in own)


def test_the_manual_lists_those_variables():
    page = (REPOSITORY / "docs/images.md").read_text()
    assert [name for names, _ in DIFFERENCES.values() for name in names if name not in page] == []


@pytest.mark.parametrize("way", ["run", "job"])
def test_the_users_own_model_cache_wins_and_stays_online(me, way):
    inside = seen_through(me, way, HF_HUB_CACHE="/mine")["env"]
    assert (inside["HF_HUB_CACHE"], inside.get("HF_HUB_OFFLINE")) == ("/mine", None)


def test_a_value_of_env_is_in_no_file_that_others_can_read_and_in_no_command_line(me, far_away):
    recorder = me.write(far_away / "recorder/apptainer", '#!/bin/sh\necho "$@" >>runtime-arguments; echo {}\n')
    recorder.chmod(0o755)
    for way in ("run", *DIFFERENCES):
        seen_through(me, way, PATH=f"{recorder.parent}:{me.env['PATH']}")
    assert (me.folder / "runtime-arguments").read_text().count("--bind=" + str(me.folder) + " ") == 5
    files = [path for path in far_away.rglob("*") if path.is_file() and path.stat().st_size < 1 << 20]
    holders = [path for path in files if SECRET.encode() in path.read_bytes()]
    assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}


def test_a_plain_job_leaves_a_short_script_that_its_record_gives_again(me):
    script = (me.folder / me.json("submit", "--", "echo", os.fsdecode(b"\xff"), "é")["script"]).read_text()
    assert len(script.splitlines()) <= 40
    job = Job.model_validate(json.loads((me.folder / "logs/.jobs/7.json").read_text()))
    spec = RunSpec.model_validate(json.loads(job.spec.to_json()))
    [library] = me.folder.glob("logs/.jobs/lib/*.sh")
    assert job_script(spec, job.batch, library) == script
    assert sys.prefix not in script


def test_a_bind_that_the_node_lacks_stops_the_job(me, far_away):
    (far_away / "brief").mkdir()
    script = me.json("submit", "--no-check", "--bind", far_away / "brief", "--", "true")["script"]
    (far_away / "brief").rmdir()
    assert f"{far_away}/brief does not exist on " in me.shell("bash", script, code=2).stderr
