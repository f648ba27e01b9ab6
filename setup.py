"""Lays out the packages; the metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

# The configs live at the top of the repository and are installed as relgraph/configs.
config_folders = Path("configs").glob("**/")
config_packages = sorted(".".join(("relgraph", *folder.parts)) for folder in config_folders)

setup(
    packages=find_packages(include=["relgraph", "relgraph.*"]) + config_packages,
    package_dir={"relgraph.configs": "configs"},
    package_data={"": ["*.yaml", "*.csv", "*.jinja", "py.typed"]},
)
