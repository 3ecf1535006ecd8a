"""The GPUs that an image is most likely for: the site's, or else this host's own."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from torchkiln.catalog.gpu_architectures import architecture_of
from torchkiln.catalog.platforms import own_platform
from torchkiln.cluster.compatibility import Placement, best_flavors, incompatibility_reason
from torchkiln.lock.auto.flavor import Gpus
from torchkiln.project.sites import Site
from torchkiln.system import process


def gpus_at_hand(site: Placement) -> Gpus:
    of_a_site = bool(site.gpus or site.site.driver)
    place = site if of_a_site else Placement(_this_host(), "", platform=site.platform)
    if not (of_a_site or (place.gpus and place.platform == own_platform())):
        return Gpus()
    title = "the site's GPUs" if of_a_site else f"this host's {' and '.join(place.gpus)}"
    return Gpus(
        title, lambda variant, torch: not incompatibility_reason(place, variant, torch), best_flavors(place), of_a_site
    )


def _this_host() -> Site:
    gpus, driver = {}, ""
    # An old driver does not know the last field.
    for fields in ("name,driver_version,compute_cap", "name,driver_version") if shutil.which("nvidia-smi") else ():
        done = process.capture(["timeout", "20", "nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"])
        for name, driver, major, minor in re.findall(r"(?m)^([^,\n]+), *([\d.]+\d)(?:, *(\d+)\.(\d))?", done.stdout):  # noqa: B007
            gpus[name] = f"sm_{major}{minor}" if major else architecture_of(name)
        if gpus:
            break
    for node in Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties") if not gpus else ():
        with suppress(OSError):
            for number in map(int, re.findall(r"(?m)^gfx_target_version ([1-9]\d*)", node.read_text())):
                target = f"gfx{number // 10000}{number // 100 % 100:x}{number % 100:x}"
                gpus[target] = target
    return Site(name="host", title="this host", gpus=gpus, driver=driver)
