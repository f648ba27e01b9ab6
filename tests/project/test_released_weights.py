"""Every digits config ends with the weights of release 7faaf99, bit for bit.

The bits depend on the processor, so the release is taken from git's history and trains here too.
Each config trains for 2 epochs, or with RELGRAPH_FULL_LENGTH=1 for as long as it says.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY, assert_same_weights

pytestmark = pytest.mark.slow

RELEASE = "7faaf99"
# The teacher comes before digits/distill, which learns from it.
CONFIGS = [
    "teacher",
    "cnn",
    "distill",
    "efficientnet",
    "mlp",
    "mobilenet",
    "resnet",
    "robustness",
    "search",
    "torchvision_resnet",
    "transformer",
    "vgg",
]
TRAIN = """
import json, pathlib, sys
import relgraph

tree, overrides, *names = sys.argv[1:]
assert pathlib.Path(relgraph.__file__).is_relative_to(tree), relgraph.__file__
folders = {}
for name in names:
    values = json.loads(overrides)
    if name != "teacher":  # Some configs train the same model, and would share a run.
        values["OUT_DIR"] = name
    (result,) = relgraph.train(relgraph.load_config(f"{tree}/configs/digits/{name}.yaml", values))
    assert result.status == "finished", name
    folders[name] = str(result.folder)
pathlib.Path("folders.json").write_text(json.dumps(folders))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's files, with the kernel that was built for this checkout."""
    tree = tmp_path_factory.mktemp("release")
    archive = tree / "release.zip"
    command = ["git", "archive", "--output", archive, RELEASE, "relgraph", "configs"]
    if not shutil.which("git") or subprocess.run(command, cwd=REPOSITORY).returncode:
        pytest.skip(f"needs git, and a history that holds the commit {RELEASE}")
    shutil.unpack_archive(archive, tree)
    for kernel in (REPOSITORY / "relgraph").rglob("_kernel*.so"):
        shutil.copy(kernel, tree / "relgraph/nn")
    return tree


@pytest.fixture(scope="module")
def run_folders(release, tmp_path_factory):
    """For the release and then for this checkout, the folder of each config's run."""
    overrides = {"DEVICE": "cpu", "TENSORBOARD": False}
    if not os.environ.get("RELGRAPH_FULL_LENGTH"):
        overrides["OPTIM.MAX_EPOCH"] = 2
    trained = []
    for tree in (release, REPOSITORY):
        study = tmp_path_factory.mktemp("study")
        command = [sys.executable, "-c", TRAIN, tree, json.dumps(overrides), *CONFIGS]
        environment = os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=study, env=environment, check=True)
        folders = json.loads((study / "folders.json").read_text())
        trained.append({name: study / folder for name, folder in folders.items()})
    return trained


def test_no_digits_config_of_the_release_is_left_out(release):
    assert {file.stem for file in release.glob("configs/digits/[!_]*.yaml")} == set(CONFIGS)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_digits_config_ends_with_the_released_weights(run_folders, name):
    released, today = run_folders
    assert_same_weights(today[name], released[name])
