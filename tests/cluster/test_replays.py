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
    assert "same       r/b" in user("replay", f"{job['id']}_1").stdout
    assert "same       r/c" in user("replay", f"{job['id']}_2", "--submit").stdout
