"""EXTRA...: prints the dependencies of pyproject.toml and of these extras, so that pip can install them alone."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirements in [project["dependencies"], *(project["optional-dependencies"][extra] for extra in sys.argv[1:])]:
    print(*requirements, sep="\n")
