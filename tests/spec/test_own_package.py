"""What is read of the user's own package."""

import pytest

from torchkiln.spec.readers.package_metadata import own_packages

SETUP = "from setuptools import setup\nimport os; os.abort()\n"


@pytest.fixture
def described(project):
    def describe(files):
        for name, text in files.items():
            (project.root / name).parent.mkdir(parents=True, exist_ok=True)
            (project.root / name).write_text(text)
        return list(own_packages(project, None))

    return describe


@pytest.mark.parametrize(
    "files",
    [
        {
            "pyproject.toml": "[project]\nname='mine'\ndynamic=['version']\nscripts={go='mine.cli:main'}\n"
            "[tool.setuptools]\npackages.find.where=['lib']\ndynamic.version.attr='mine.about.VERSION'",
            "lib/mine/about.py": "VERSION = '1.2'",
        },
        {
            "pyproject.toml": "[project]\nname='mine'\ndynamic=['version']\nscripts={go='mine.cli:main'}\n"
            "[tool.hatch]\nversion.path='v.py'\nbuild.targets.wheel.packages=['lib/mine']",
            "v.py": '__version__: str = "1.2"',
        },
        {
            "pyproject.toml": "[tool.poetry]\nname='mine'\nversion='1.2'\nscripts={go='mine.cli:main'}\n"
            "packages=[{include='mine', from='lib'}]"
        },
        {
            "setup.py": SETUP + "setup(name='mine', version=read(), package_dir={'': 'lib'},"
            " entry_points=dict(console_scripts=['go = mine.cli:main']))",
            "lib/mine/__init__.py": "__version__ = '1.2'",
        },
        {
            "setup.py": SETUP + "setup(name='mine', version='1.2', package_dir={'mine': 'lib/mine'},"
            " entry_points='[console_scripts]\\ngo=mine.cli:main')"
        },
        {
            "setup.cfg": "[metadata]\nname = mine\nversion = file: V\n[options]\npackage_dir =\n  =lib\n"
            "[options.entry_points]\nconsole_scripts =\n  go = mine.cli:main",
            "V": "1.2\n",
        },
    ],
)
def test_each_way_of_declaring_it(described, files):
    [package] = described(files)
    assert (package.name, package.version, package.folders) == ("mine", "1.2", ("lib",))
    assert package.entry_points == {"console_scripts": {"go": "mine.cli:main"}}


@pytest.mark.parametrize(
    "text", ["[tool.ruff]", "[project]\nname='a'\n[tool.uv]\npackage=false", "[project", "[project]\nname=5"]
)
def test_a_file_that_gives_no_package(described, text):
    assert described({"pyproject.toml": text}) == []


def test_an_entry_point_cannot_be_a_path_or_code(described):
    scripts = "{'../x'='a:b', bad='a:b; import os', good='a:b'}"
    [package] = described({"pyproject.toml": f"[project]\nname='a'\nscripts={scripts}"})
    assert package.entry_points == {"console_scripts": {"good": "a:b"}}
