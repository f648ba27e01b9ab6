"""Lays out the packages and builds the CPU kernel; the metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, find_packages, setup

# The configs live at the top of the repository and are installed as relgraph/configs.
config_folders = Path("configs").glob("**/")
config_packages = sorted(".".join(("relgraph", *folder.parts)) for folder in config_folders)

sources = Path("relgraph/nn/csrc")
kernel = Extension(
    "relgraph.nn._kernel",
    sources=sorted(path.as_posix() for path in sources.glob("*.c")),
    depends=sorted(path.as_posix() for path in sources.glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=["-std=gnu11", "-O3", "-g0", "-fno-wrapv", "-ffp-contract=fast"],
    optional=True,  # Without a compiler, stock operators serve.
)

setup(
    packages=find_packages(include=["relgraph", "relgraph.*"]) + config_packages,
    package_dir={"relgraph.configs": "configs"},
    package_data={"": ["*.yaml", "*.csv", "*.jinja", "py.typed"]},
    ext_modules=[kernel],
)
