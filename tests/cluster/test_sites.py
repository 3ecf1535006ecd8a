import socket
from dataclasses import replace

import pytest
import tomli

from torchkiln.cluster import allocation, sinfo
from torchkiln.cluster.allocation import ResourceRequest, allocate
from torchkiln.cluster.cost import cost_of
from torchkiln.cluster.huggingface import wanted_files
from torchkiln.project.settings import load_settings
from torchkiln.project.sites import find_site, load_sites
from torchkiln.system.durations import parse_duration


def job(project, site, **resources):
    return allocate(find_site(project, site), ResourceRequest(**resources), wants_gpu=True)


@pytest.mark.parametrize(
    ("host", "site"),
    [
        ("login2.frontera.tacc.utexas.edu", "frontera"),
        ("explorer-01", "explorer"),
        ("Setonix-04", "setonix"),
        ("aluminium", "generic"),
        ("login07.leonardo.local", "leonardo"),
        ("jean-zay3", "jean-zay"),
        ("dt-login02.delta.ncsa.illinois.edu", "delta"),
        ("gh-login02.delta.ncsa.illinois.edu", "deltaai"),
        ("int4.local.snellius.surf.nl", "snellius"),
        ("login01", "generic"),
    ],
)
def test_the_site_is_detected(project, monkeypatch, host, site):
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    monkeypatch.setattr(socket, "getfqdn", lambda: host)
    assert find_site(project).name == site


@pytest.mark.parametrize(
    ("name", "value", "site"),
    [
        ("NERSC_HOST", "perlmutter", "perlmutter"),
        ("LMOD_SYSTEM_NAME", "Delta", "delta"),
        ("LMOD_SYSTEM_NAME", "DeltaAI", "generic"),
        ("CLUSTER_NAME", "daint", "alps"),
        ("CLUSTER_NAME", "mine", "generic"),
    ],
)
def test_a_site_is_detected_by_the_value_of_a_variable(project, monkeypatch, name, value, site):
    monkeypatch.setenv(name, value)
    assert find_site(project).name == site


def test_every_shipped_profile_names_its_source_and_takes_a_plain_job(project):
    for name, site in load_sites(project).items():
        assert site.source or name == "generic"
        assert not list(allocation.problems(job(project, name)))


@pytest.mark.parametrize(
    ("site", "resources", "options"),
    [
        ("perlmutter", {"gpus": 4}, "--qos=regular --constraint=gpu --nodes=1 --ntasks=1 --cpus-per-task=128"),
        ("perlmutter", {"constraint": "hbm80g", "qos": "debug"}, "--qos=debug --constraint=gpu&hbm80g"),
        ("perlmutter", {"gpus": 0}, "--constraint=cpu"),
        ("jean-zay", {"gpu_type": "a100"}, "--partition=gpu_p5 --constraint=a100"),
        ("snellius", {"gpu_type": "h100", "gpus": 2}, "--cpus-per-task=32 --gpus=2 "),
        (
            "snellius",
            {"nodes": 2, "gpus": 4, "tasks_per_node": 0},
            "=18 --ntasks-per-node=4 --gpus-per-node=4",
        ),
        ("narval", {}, "--gpus-per-node=a100:1"),
    ],
)
def test_how_a_site_is_asked(project, site, resources, options):
    assert options in " ".join(allocation.as_arguments(job(project, site, **resources).options))


def test_a_node_gets_the_fast_networks_settings_only_in_a_job_on_several(project):
    site = find_site(project, "juwels")
    assert site.for_a_job(1).env == {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
    assert site.for_a_job(2).env["NCCL_SOCKET_IFNAME"] == "ib0"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 1800), ("2:30", 150), ("2:00:00", 7200), ("1-12", 129600), ("1-0:30", 88200), ("1h30m", 5400)],
)
def test_durations_mean_what_they_do_in_slurm(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("site", "resources", "cost"),
    [
        ("frontera", {"seconds": 7200}, "6 SU (1 node x 2 h x 3 per node-hour)"),
        ("frontera", {"seconds": 60, "nodes": 2, "gpus": 4}, "1.5 SU (2 nodes x 0.25 h x 3 per node-hour)"),
        ("setonix", {"gpus": 2}, "128 SU (2 GPUs x 1 h x 64 per GPU-hour)"),
        ("lumi", {"mem": "200G"}, "2 GPU-hours (4 GPUs x 1 h x 0.5 per GPU-hour)"),
        ("explorer", {}, "None"),
        ("snellius", {"requeue": 2, "array": "0-9%2"}, "3840 SBU (10 tasks x 3 runs x 1 GPU x 1 h x 128 per GPU-hour)"),
    ],
)
def test_the_cost(project, site, resources, cost):
    assert str(cost_of(job(project, site, **resources))) == cost


@pytest.mark.parametrize(
    ("site", "resources", "cause", "fix"),
    [
        ("explorer", {"seconds": 36000}, "allows 8:00:00, not 10:00:00", "multigpu"),
        ("explorer", {"gpus": 2}, "allows 1 GPU(s) in a job", "--partition multigpu"),
        ("explorer", {"partition": "short"}, "has no GPUs", "--partition gpu"),
        ("frontera", {"partition": "rtx-dev", "nodes": 3}, "allows 2 node(s)", "--partition rtx"),
        ("frontera", {"mem": "8G"}, "rejects --mem", "leave out --mem"),
        ("setonix", {"cpus": 4}, "rejects --cpus-per-task", "leave out --cpus"),
        ("setonix", {"account": "pawsey1"}, "looks like *-gpu", "--account pawsey1-gpu"),
        ("leonardo", {"seconds": 200000}, "allows 24:00:00", "--qos boost_qos_lprod"),
        ("perlmutter", {"qos": "shared", "gpus": 4}, "allows 2 GPU(s)", "--qos regular"),
        ("marbec", {"gpus": 4}, "has 3 GPUs on a node", "lower --gpus"),
    ],
)
def test_a_job_that_cannot_work(project, site, resources, cause, fix):
    [problem] = allocation.problems(job(project, site, **resources))
    assert cause in problem.message
    assert fix in problem.fix


def test_gpus_that_are_paid_for_and_idle(project):
    assert "3 of each node's 4 GPUs" in next(allocation.cautions(job(project, "frontera")))
    assert not list(allocation.cautions(job(project, "frontera", gpus=4)))


def test_a_passed_through_option_joins_ours(project):
    options = dict(
        job(
            project, "generic", gpus=2, after=("5",), extra=(("--gres", "nvme:9"), ("--dependency", "singleton"))
        ).options
    )
    assert (options["--gres"], options["--dependency"]) == ("gpu:2,nvme:9", "afterok:5,singleton")
    assert options["--cpus-per-task"] == "2"


def test_a_user_changes_a_profile(user):
    user.write("torchkiln.toml", '[sites.explorer]\ndriver = "470.82"\ngpus = { h200 = "sm_90" }\n')
    listed = user.json("flavors", "--site", "explorer")
    assert [row["name"] for row in listed["flavors"] if row["fits"]] == ["cpu", "cu118"]
    assert "flavor: cu118, going by the site" in user("lock", "--flavor=auto", "--site=explorer", "--dry-run").stderr


def test_the_checks_of_a_build(user):
    asked = ("build", "--flavor", "cu130", "--site", "explorer", "--dry-run")
    assert "sbatch --partition=short" in user(*asked, "--gpu-type", "h200").stderr
    assert "forbids" not in user(*asked, "--no-check", SLURM_JOB_ID="7").stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "[sites.mine]\n\nmodule = []",
            "unknown setting sites.mine.module (torchkiln.toml:3)\nhint: did you mean modules",
        ),
        ('[sites.lumi.partitions.dev-g]\nmax-time = "long"', "max_time (torchkiln.toml:2)\nhint: write it as 2:00:00"),
        ('[sites.mine]\nbinds = "/scratch"', "should be a valid list"),
        ('[sites.mine]\nmodules = ["a\\nb"]', "not a valid sites.mine.modules (torchkiln.toml:2)"),
        ("[site.mine]\nbinds = []", "[sites.NAME]"),
    ],
)
def test_a_bad_profile(user, text, cause):
    user.write("torchkiln.toml", text)
    assert cause in user("flavors", code=2).stderr


def test_a_draft_from_sinfo_is_a_valid_profile(project):
    listing = "cpu*|infinite|(null)\ng.1|1-00:00:00|gpu:v100:2(S:0-1),gpu:new:1\ng.1|1-00:00:00|gpu:4\n"
    shown = "ClusterName = a.b\nPartitionName=g.1 AllowQos=high MaxNodes=4 OverSubscribe=EXCLUSIVE JobDefaults=(null)\n"
    text = sinfo.as_toml("mine", sinfo.with_configuration(sinfo.draft_profile(listing), shown))
    assert tomli.loads(text)["site"] == "mine"
    (project.root / "torchkiln.toml").write_text(text)
    site = find_site(replace(project, settings=load_settings(project.root, {})))
    assert (site.partition, site.cpu_partition, site.limits("g.1").max_time) == ("g.1", "cpu", 86400)
    assert (site.hosts, site.limits("g.1").qos, site.limits("g.1").whole_nodes) == (r"^a\.b$", "high", True)
    assert (site.gpus_in("g.1"), site.limits("g.1").gpus_per_node) == ({"v100": "sm_70", "new": "", "": ""}, 4)


def test_only_torchs_weights_are_downloaded():
    files = ["config.json", "model.safetensors", "pytorch_model.bin", "tf_model.h5", "onnx/x", "old/pytorch_model.bin"]
    assert wanted_files(files, ()) == ["config.json", "model.safetensors", "old/pytorch_model.bin"]
    assert wanted_files(files, ("*.h5",)) == ["tf_model.h5"]
