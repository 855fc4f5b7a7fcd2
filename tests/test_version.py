import tomllib
from pathlib import Path

import cellsde as cs


def test_version_attribute_matches_pyproject():
    pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    assert cs.__version__ == pyproject["project"]["version"]
