"""The configs and catalogues that come with relgraph, usable by name."""

import os
from pathlib import Path

from relgraph.common.errors import InputError, nearest

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = _PACKAGE / "configs"
CONFIG_ROOT = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    """Files by name, such as `digits/mlp`. Those starting with `_` serve only as bases."""
    files = sorted(CONFIG_ROOT.rglob("[!_]*.yaml"), key=lambda file: file.with_suffix(""))
    return {file.relative_to(CONFIG_ROOT).with_suffix("").as_posix(): file for file in files}


def short_name(reference: str) -> str:
    """A shipped config's name, or else the path without detours."""
    path = Path(reference).resolve()
    if path.is_relative_to(CONFIG_ROOT):
        return path.relative_to(CONFIG_ROOT).with_suffix("").as_posix()
    return os.path.normpath(reference)


def shipped_catalogs() -> dict[str, Path]:
    return {file.stem: file for file in sorted(CONFIG_ROOT.glob("catalogs/*.csv"))}


def find_catalog(reference: str | Path) -> Path:
    path, shipped = Path(reference).expanduser(), shipped_catalogs()
    if path.exists():
        return path
    if str(reference) in shipped:
        return shipped[str(reference)]
    raise InputError(
        f"there is no catalogue {reference}; the shipped ones are {', '.join(shipped)}"
    )


def find_config(reference: str | Path, beside: Path = Path()) -> Path:
    """The file at that path, from the folder `beside`; failing that, the shipped config."""
    path = beside / Path(reference).expanduser()
    if path.is_dir() and (path / "config.yaml").is_file():
        return path / "config.yaml"
    if path.exists() and not path.is_dir():
        return path
    name = Path(reference).as_posix().removeprefix("configs/").removesuffix(".yaml")
    shipped = shipped_configs()
    if name in shipped:
        return shipped[name]
    guess = nearest(name, shipped)
    hint = f"did you mean {guess}?" if guess else "`relgraph configs` lists the shipped ones"
    raise InputError(f"there is no config file or shipped config named {reference}; {hint}")
