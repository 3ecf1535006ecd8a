"""A build's bill of materials, in CycloneDX 1.6. It holds no time, so that it is as repeatable as the image."""

import json
import uuid
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlencode

from torchkiln.conda.lockfile import ALIAS, CondaPackage
from torchkiln.image.manifest import Manifest
from torchkiln.lock.model import Lock, PipPackage

SBOM_FILE = "sbom.json"


def render_sbom(manifest: Manifest, lock: Lock, base: Sequence[CondaPackage]) -> str:
    places = {"environment": lock.conda, "base": base}
    components = [_conda(place, package) for place, packages in places.items() for package in packages]
    components += map(_pip, lock.record.pip)
    if manifest.base:
        components.append({"type": "container", "bom-ref": "base", "name": manifest.base})
    known = {component["bom-ref"] for component in components}
    dependencies = [
        {"ref": f"{place}:{package.name}", "dependsOn": sorted({f"{place}:{name}" for name in package.depends} & known)}
        for place, packages in places.items()
        for package in packages
    ]
    properties = [{"name": name.replace(".", ":"), "value": value} for name, value in manifest.labels.items()]
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_OID, manifest.id).urn,
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "torchkiln", "version": manifest.torchkiln}]},
            "component": {"type": "container", "name": manifest.name, "version": manifest.id, "properties": properties},
        },
        "components": components,
        "dependencies": dependencies,
    }
    return json.dumps(document, indent=2) + "\n"


def _conda(place: str, package: CondaPackage) -> dict[str, Any]:
    channel, subdir, _ = package.url.removeprefix(f"{ALIAS}/").rsplit("/", 2)
    qualifiers = urlencode({"build": package.build, "channel": channel, "subdir": subdir}, quote_via=quote)
    return _component(
        f"{place}:{package.name}", package, f"pkg:conda/{package.name}@{quote(package.version)}?{qualifiers}"
    )


def _pip(package: PipPackage) -> dict[str, Any]:
    component = _component(f"pip:{package.name}", package, f"pkg:pypi/{package.name}@{quote(package.version)}")
    origin = package.url or package.links or package.index
    return component | {"properties": [{"name": "torchkiln:origin", "value": origin}]}


def _component(reference: str, package: CondaPackage | PipPackage, purl: str) -> dict[str, Any]:
    hashes = [{"alg": "SHA-256", "content": package.sha256}] if package.sha256 else []
    names = {"bom-ref": reference, "name": package.name, "version": package.version}
    return {"type": "library", **names, "purl": purl, "hashes": hashes}
