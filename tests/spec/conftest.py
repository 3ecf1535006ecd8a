import pytest


@pytest.fixture
def repository(project):
    """A function that writes files into a project, and returns it."""

    def write(files):
        for name, text in files.items():
            (project.root / name).parent.mkdir(parents=True, exist_ok=True)
            (project.root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return project

    return write
