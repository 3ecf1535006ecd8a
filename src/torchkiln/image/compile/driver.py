"""The program that a build starts in place of gcc, g++ and nvcc. It edits the arguments, and runs the real one.

It is run as a script for every source file, so it imports only the standard library.
"""

import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

_TAKES_A_VALUE = r"-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code|-t|--threads"
_FOR_ONE_TARGET = {"-ptx", "--ptx", "-cubin", "--cubin", "-E", "-M"}


def for_gcc(arguments: Sequence[str], places: dict[str, str]) -> list[str]:
    """Keep the build's folders out of the result. `places` gives the name that each is to have there."""
    edited = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if re.match(r"-Wl,(.*,)?(-R|--?rpath(?!-link))", argument) or previous in ("-Wl,-rpath", "-Wl,-R"):
            argument = _renamed(argument, places)
        edited.append(argument)
    return [*edited, *(f"-ffile-prefix-map={folder}={name}" for folder, name in places.items())]


def for_nvcc(arguments: Sequence[str], targets: Sequence[str], places: dict[str, str]) -> list[str]:
    """Compile for the chosen targets, even where a package lists its own, and in one thread, to bound the memory."""
    if _FOR_ONE_TARGET & set(arguments) or not any(re.search(r"\.(cu|cpp|cc|o)$", each) for each in arguments):
        return list(arguments)
    kept, own, words = [], [], iter(arguments)
    for word in words:
        found = re.fullmatch(rf"({_TAKES_A_VALUE})(?:=(.*)|(\d+))?", word)
        if not found:
            kept.append(word)
        elif (value := found[2] or found[3] or next(words, "")) and found[1] not in ("-t", "--threads"):
            own.append(f"{found[1]}={value}")
    named = set(re.findall(r"(?:sm|compute)_(\d+[af]?)", " ".join(own)))
    flags = [flag for target in targets for flag in _gencode(target, named)]
    # Left alone, nvcc writes its process id and a hash of the file's path into the names of symbols.
    repeatable = ["--objdir-as-tempdir"]
    if len(sources := [word for word in kept if word.endswith(".cu")]) == 1:
        name = re.sub(r"[^\w./-]", "_", _renamed(os.path.realpath(sources[0]), places))
        repeatable += [word for tool in ("-Xcudafe", "-Xcicc") for word in (tool, f"--orig_src_path_name={name}")]
    return [*kept, *(flags or own), *repeatable]


def _renamed(text: str, places: dict[str, str]) -> str:
    for folder, name in reversed(places.items()):
        text = text.replace(folder, name)
    return text


def _gencode(target: str, named: set[str]) -> list[str]:
    """Return nvcc's options for a target. The package's own list gives its oldest GPU, and any sm_90a."""
    name = target.removeprefix("sm_").removesuffix("+PTX")
    floors = [int(each) for each in named if each.isdigit()]
    if special := [each for each in sorted(named) if each.rstrip("af") == name != each and name not in named]:
        return [f"-gencode=arch=compute_{special[0]},code=sm_{special[0]}"]
    if named and name not in named and not any(floor <= int(name.rstrip("af")) for floor in floors):
        return []
    kinds = ("sm", "compute") if target.endswith("+PTX") else ("sm",)
    return [f"-gencode=arch=compute_{name},code={kind}_{name}" for kind in kinds]


def main(settings_file: str, real: str, *arguments: str) -> None:
    settings = json.loads(Path(settings_file).read_bytes())
    if Path(real).name == "nvcc":
        os.execv(real, [real, *for_nvcc(arguments, settings["targets"], settings["places"])])
    os.execv(real, [real, *for_gcc(arguments, settings["places"])])


if __name__ == "__main__":
    main(*sys.argv[1:])
