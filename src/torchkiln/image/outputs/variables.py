"""The variables that an image declares to runtimes other than Apptainer."""

from torchkiln.catalog.flavors import Variant
from torchkiln.image.manifest import PREFIX, Manifest

VARIABLES = (
    f"PATH={PREFIX}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    *("LANG=C.UTF-8", "PYTHONNOUSERSITE=1", "NVIDIA_DRIVER_CAPABILITIES=compute,utility"),
)


def variables_with_gpus(manifest: Manifest) -> tuple[str, ...]:
    """Return the image's variables, with those that ask enroot to mount NVIDIA's driver."""
    return (*VARIABLES, "NVIDIA_VISIBLE_DEVICES=all") if Variant(manifest.variant).vendor == "nvidia" else VARIABLES
