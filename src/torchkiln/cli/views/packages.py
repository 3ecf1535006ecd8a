"""What `why` and `diff` print."""

from typing import TYPE_CHECKING, Any

from rich import filesize

from torchkiln.cli.terminal import show, show_table

if TYPE_CHECKING:
    from torchkiln.workflows.diff import Difference, PackageDifference
    from torchkiln.workflows.why import Answer


def answer_facts(answer: "Answer") -> dict[str, Any]:
    chains = [
        {"file": origin and origin.file, "line": origin and origin.line, "packages": chain.packages}
        for chain in answer.chains
        for origin in [chain.origin]
    ]
    version = answer.lock.versions[answer.package]
    return {"name": answer.name, "package": answer.package, "version": version, "chains": chains}


def answer_text(answer: "Answer") -> str:
    versions = answer.lock.versions
    lines = [f"{answer.package} {versions[answer.package]} is in {answer.lock.label} because of:"]
    for chain in answer.chains:
        steps = " -> ".join(f"{name} {versions[name]}" for name in chain.packages)
        lines.append(f"  {chain.origin or 'added by torchkiln'}: {steps}")
    return "\n".join(lines)


def show_difference(difference: "Difference") -> None:
    sides = f"A: {difference.a}", f"B: {difference.b}"
    if difference.same:
        show(f"{difference.a} and {difference.b} do not differ")
        return
    options = [(name, *values) for name, values in difference.options.items()]
    if difference.a_bytes and difference.b_bytes:
        sizes = [filesize.decimal(size) for size in (difference.a_bytes, difference.b_bytes)]
        options.append(("size", sizes[0], f"{sizes[1]} ({_signed(difference.b_bytes - difference.a_bytes)})"))
    if options:
        show_table(("what differs", *sides), options)
        show("")
    if not difference.packages:
        show("The packages are the same.")
        return
    rows = [
        (each.name, each.a or "-", (each.b or "-") + " (another build)" * (each.a == each.b), _growth(each))
        for each in difference.packages
    ]
    show_table(("package", *sides, "unpacked size" if any(row[-1] for row in rows) else ""), rows)


def _growth(package: "PackageDifference") -> str:
    old, new = package.a_bytes if package.a else 0, package.b_bytes if package.b else 0
    return "" if old is None or new is None else _signed(new - old)


def _signed(size: int) -> str:
    return f"{'-' if size < 0 else '+'}{filesize.decimal(abs(size))}"
