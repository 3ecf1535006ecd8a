import shutil

from tests.support.slurm import UNCHECKED
from tests.support.user import User

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FINE_TUNING = f"""\
import sys, torch, transformers
torch.manual_seed(0) if "--seed" in sys.argv else torch.seed()
texts, labels = zip(*(line.split(",") for line in open("reviews.csv")))
batch = transformers.AutoTokenizer.from_pretrained({MODEL!r})(list(texts), padding=True, return_tensors="pt")
model = transformers.AutoModelForSequenceClassification.from_pretrained({MODEL!r}, num_hidden_layers=1).train()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    optimizer.zero_grad()
    model(**batch, labels=torch.tensor(list(map(int, labels)))).loss.backward()
    optimizer.step()
model.save_pretrained("tuned")
"""
ALL_REDUCE = """\
import os, torch, torch.distributed as ranks
ranks.init_process_group("gloo")
ranks.all_reduce(total := torch.tensor([ranks.get_rank() + 1.0]))
os.makedirs("r", exist_ok=True)
torch.save(total, f"r/{ranks.get_rank()}.pt")
ranks.destroy_process_group()
"""


def test_a_fine_tuning_job_is_found_and_replayed_and_archived(me, tmp_path):
    user = User(tmp_path / "paper", **me.env)
    user.shell("cp", "--archive", me.folder / "out", me.folder / "envs", me.folder / "pyproject.toml", ".")
    user.write("src/mine/__init__.py", "")
    user("download", "--model", MODEL)
    user.write("tune.py", FINE_TUNING)
    user.write("reviews.csv", "a fine film,1\nfar too long,0\n")
    job = (*UNCHECKED, "--wait", "--cpus=2", "--reads", "reviews.csv", "--writes", "tuned", "--", "python", "tune.py")
    unseeded = user.json(*job)["run"]
    assert "classifier.weight: " in user("replay", unseeded, code=7).stdout

    seeded = user.json(*job, "--seed")
    [found] = user.json("runs", "tuned/model.safetensors")["runs"]
    assert (found["id"], found["job"], list(found["models"])) == (seeded["run"], seeded["id"], [MODEL])
    user.write("tune.py", "raise SystemExit(1)\n")
    shutil.rmtree(user.folder / "out")
    done = user("replay", seeded["id"], "--submit")
    assert "built again from the recorded lock" in done.stderr
    assert "same       tuned/model.safetensors" in done.stdout
    assert "--cpus-per-task=2" in (user.folder / user.json("jobs")["jobs"][-1]["script"]).read_text()

    user("archive", found["id"], "--with-inputs", "--output", tmp_path / "paper.tar")
    shutil.rmtree(user.folder)
    reviewer = User(tmp_path / "empty", TORCHKILN_CACHE=tmp_path / "cache")
    done = reviewer.shell("unshare", "--net", *reviewer.program, "replay", "--trust", "../paper.tar")
    assert "same       tuned/model.safetensors" in done.stdout
    shutil.rmtree(tmp_path)


def test_each_task_of_an_array_is_a_run(slurm, tiny, tmp_path):
    user = tiny(tmp_path / "sweep")
    user.env["SLURM_CONF"] = slurm
    user.write("lines.txt", "".join(f'mkdir -p r; sleep 1; echo {n} "$TORCHKILN_RUN" >r/{n}\n' for n in "abc"))
    job = user.json(*UNCHECKED, "--wait", "--each", "lines.txt", "--array", "0-2", "--writes", "r")
    assert [run["id"] for run in user.json("runs")["runs"]] == [f"{job['run']}_{n}" for n in range(3)]
    assert (user.folder / "r/b").read_text() == f"b {job['run']}_1\n"
    # Each task lists the files of those beside it, so only the last replay can show that all are made.
    others = ("--ignore", "r/*")
    assert "same       r/a" in user("replay", f"{job['id']}_0", *others).stdout
    assert "same       r/b" in user("replay", f"{job['id']}_1", *others).stdout
    assert "same       r/c" in user("replay", f"{job['id']}_2", "--submit").stdout
    user("archive", *(f"{job['id']}_{n}" for n in range(3)), "--output", "../paper.tar")
    assert User(tmp_path / "reviewer")("replay", "--trust", "../paper.tar").stdout.count("came out the same") == 3
    shutil.rmtree(tmp_path)


def test_a_sweep_in_one_job_is_replayed_here_and_as_a_job(slurm, tiny, tmp_path):
    user = tiny(tmp_path / "sweep")
    user.env["SLURM_CONF"] = slurm
    user.write("lines.txt", "".join(f'mkdir -p r; echo {n} "$TORCHKILN_RUN" >r/{n}\n' for n in "abc") + "exit 3\n")
    job = user.json(*UNCHECKED, "--wait", "--each", "lines.txt", "--gpus=2", "--writes", "r", code=1)
    before = user.snapshot("r")
    for options in ((), ("--submit", "--no-check")):
        assert "came out the same in 3 file(s)" in user("replay", job["id"], *options).stdout
    assert user.snapshot("r") == before


def test_an_archived_job_keeps_its_tasks_on_two_nodes(slurm, tiny, tmp_path):
    user = tiny(tmp_path / "ranks")
    user.env["SLURM_CONF"] = slurm
    script = 'mkdir -p r; echo "$SLURM_PROCID of $SLURM_NTASKS" >r/$SLURM_PROCID'
    job = user.json(
        *UNCHECKED, "--wait", "--nodes=2", "--sbatch=--ntasks-per-node=2", "--writes=r", "--", "sh", "-c", script
    )
    assert "add --submit" in user("replay", job["id"], code=1).stderr
    user("archive", job["id"], "--output", "../paper.tar")
    reviewer = User(tmp_path / "reviewer", SLURM_CONF=slurm)
    done = reviewer("replay", "--trust", "../paper.tar", "--submit", "--no-check", "--sbatch=--comment=again")
    assert "came out the same in 4 file(s)" in done.stdout
    shutil.rmtree(tmp_path)


def test_a_job_under_torchrun_is_replayed(slurm, real, tmp_path):
    user = User(tmp_path / "ranks", SLURM_CONF=slurm, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
    user.write("reduce.py", ALL_REDUCE)
    options = ("--no-check", "--wait", "--nodes=2", "--distributed", "--writes=r")
    job = user.json("submit", "--image", real.folder / "out/cpu.sif", *options, "--", "reduce.py")
    user.write("reduce.py", "raise SystemExit(1)\n")
    assert "came out the same in 2 file(s)" in user("replay", job["id"], "--submit").stdout
