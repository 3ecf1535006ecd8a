"""A site's profile, drafted from what sinfo and scontrol list. Pure functions."""

import re
from typing import Any

import tomli_w

from torchkiln.catalog.gpu_architectures import architecture_of


def draft_profile(listing: str) -> dict[str, Any]:
    """Draft a profile from lines such as `gpu*|1-00:00:00|gpu:a100:4(S:0-1)`. A star marks the default partition."""
    partitions: dict[str, dict[str, Any]] = {}
    default = ""
    for name, star, limit, resources in re.findall(r"^([^|*\s]+)(\*?)\|(.*)\|(.*)$", listing, re.MULTILINE):
        default = name if star else default
        partition = partitions.setdefault(name, {"gpus": {}})
        if re.fullmatch(r"[\d:-]+", limit) and limit.strip("0:-"):
            partition["max_time"] = limit
        found = re.findall(r"\bgpu:(?:([^:,]+):)?(\d+)(?=[(,]|$)", resources.strip())
        partition["gpus"] |= {kind: architecture_of(kind) for kind, _ in found}
        if found:
            partition["gpus_per_node"] = max(partition.get("gpus_per_node", 0), sum(int(count) for _, count in found))
    with_gpus = [name for name, partition in partitions.items() if partition["gpus"]]
    profile: dict[str, Any] = {"partition": default if default in with_gpus else next(iter(with_gpus), default)}
    if default != profile["partition"]:
        profile["cpu_partition"] = default
    return profile | {"partitions": partitions}


def with_configuration(profile: dict[str, Any], shown: str) -> dict[str, Any]:
    """Add what scontrol shows: the cluster's settings as `Name = value`, and a line for each partition."""
    settings = dict(re.findall(r"(?m)^(\w+) += (.*)$", shown))
    added: dict[str, Any] = {}
    if name := settings.get("ClusterName"):
        added["hosts"] = f"^{re.escape(name)}$"
    if settings.get("TmpFS", "/tmp") != "/tmp":
        added["local_dir"] = settings["TmpFS"]
    partitions = dict(profile["partitions"])
    for line in re.findall(r"(?m)^PartitionName=.*", shown):
        fields = dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line))
        if fields["PartitionName"] in partitions:
            partitions[fields["PartitionName"]] = partitions[fields["PartitionName"]] | _limits(fields)
    return added | profile | {"partitions": partitions}


def _limits(fields: dict[str, str]) -> dict[str, Any]:
    cores = re.search(r"DefCpuPerGPU=(\d+)", fields.get("JobDefaults", ""))
    nodes, allowed = fields.get("MaxNodes", ""), fields.get("AllowQos", "ALL")
    found = {
        "max_nodes": int(nodes) if nodes.isdecimal() else 0,
        "whole_nodes": fields.get("OverSubscribe") == "EXCLUSIVE",
        "cores_per_gpu": int(cores[1]) if cores else 0,
        "qos": allowed if allowed != "ALL" and "," not in allowed else "",
    }
    return {key: value for key, value in found.items() if value}


def as_toml(name: str, profile: dict[str, Any]) -> str:
    heading = "# Drafted from sinfo and scontrol. Add the modules, binds and charges that your site's manual gives.\n"
    return heading + tomli_w.dumps({"site": name, "sites": {name: profile}})
