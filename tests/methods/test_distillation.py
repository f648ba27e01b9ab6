import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import rel_entr, softmax

import relgraph
from relgraph import InputError, analysis
from relgraph.datasets.dataset import Normalization
from relgraph.loaders.batches import Batch
from relgraph.methods.distillation import Teacher, distillation_loss
from relgraph.runs.stored import open_run
from tests.helpers import assert_same_weights, tiny_config

QUIET = {"TENSORBOARD": False, "LOG_DEST": "file"}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    values = QUIET | {"OUT_DIR": tmp_path_factory.mktemp("teacher"), "OPTIM.MAX_EPOCH": 4}
    return relgraph.train(relgraph.load_config("digits/teacher", values))[0].folder


def student(teacher, **overrides):
    values = {name.replace("__", "."): value for name, value in overrides.items()}
    return relgraph.train(tiny_config(QUIET | {"DISTILL.TEACHER": teacher} | values))[0]


def test_the_loss_by_hand():
    ours, theirs = np.array([[1.0, 2, 0], [0, 0, 3]]), np.array([[3.0, 0, 0], [1, 2, 2]])
    soft = rel_entr(softmax(theirs / 2, 1), softmax(ours / 2, 1)).sum(1).mean()
    hard = -np.log(softmax(ours, 1)[[0, 1], [0, 2]]).mean()
    config = tiny_config({"DISTILL.TEACHER": "t", "DISTILL.TEMPERATURE": 2, "DISTILL.WEIGHT": 0.7})
    models = (lambda _: torch.tensor(theirs)), (lambda _: torch.tensor(ours))
    loss = distillation_loss(config, *models, Batch(None, torch.tensor([0, 2])))
    assert loss.item() == pytest.approx(0.7 * 4 * soft + 0.3 * hard)


def test_a_teacher_teaches_what_the_labels_do_not(teacher):
    from sklearn.datasets import load_digits

    digits, real = load_digits(), relgraph.load_run(teacher)
    images = (digits.images * 255 / 16).round().astype(np.uint8)
    shuffled = np.random.default_rng(0).permutation(digits.target[:1400])
    np.savez(
        "noisy",
        x_train=images[:1400],
        y_train=shuffled,
        x_test=images[1400:],
        y_test=digits.target[1400:],
    )
    data = {"TRAIN__DATASET": "npz", "DATA__ROOT": "noisy.npz", "OPTIM__MAX_EPOCH": 8}
    assert student("", **data).top1_err > 70
    assert student(teacher, DISTILL__WEIGHT=1, **data).top1_err < 25
    torch.testing.assert_close(relgraph.load_run(teacher).state_dict(), real.state_dict())


def test_the_teacher_is_outside_the_budget_and_inside_the_identity(teacher):
    alone, unheeded, taught = student(""), student(teacher, DISTILL__WEIGHT=0), student(teacher)
    assert_same_weights(alone.folder, unheeded.folder)
    assert taught.record["flops"] == alone.record["flops"]
    assert len(analysis.read_results("runs").tasks) == 3
    moved = shutil.copytree(teacher, "moved")
    assert student(moved).folder == taught.folder
    assert student(alone.folder).folder != taught.folder


def test_a_student_resumes_exactly_and_opens_without_its_teacher(teacher):
    copy = shutil.copytree(teacher, "copy")
    whole = student(copy, OUT_DIR="whole")
    student(copy, TRAIN__STOP_AFTER_EPOCHS=1)
    assert_same_weights(student(copy).folder, whole.folder)
    shutil.rmtree(copy)
    assert len(relgraph.load_run(whole.folder).classes) == 10


def test_the_teacher_sees_images_as_it_was_trained_to(teacher):
    model, pixels = relgraph.load_run(teacher), np.random.default_rng(0).uniform(0, 255, (1, 8, 8))
    expected = model(model.preprocess(pixels)[None])
    students = (torch.tensor(pixels).float().expand(1, 3, 8, 8) - 5) / 2
    seen = Teacher(open_run(teacher), Normalization((5.0,) * 3, (2.0,) * 3))
    torch.testing.assert_close(seen(students), expected, rtol=1e-4, atol=1e-4)
    assert student(teacher, TRAIN__IM_SIZE=12, MATCH__TOLERANCE=0.1).status == "finished"


def test_a_teacher_that_cannot_teach_is_refused(teacher):
    np.savez("other", x=np.zeros((600, 8, 8), np.uint8), y=np.arange(600) % 2)
    (Path(shutil.copytree(teacher, "paused")) / "result.json").unlink()
    for path, overrides, complaint in (
        ("missing", {}, "DISTILL.TEACHER.*missing"),
        ("paused", {}, "DISTILL.TEACHER.*paused"),
        (
            teacher,
            {"TRAIN__DATASET": "npz", "DATA__ROOT": "other.npz"},
            "classes.*other.npz",
        ),
        ("", {"DISTILL__WEIGHT": 0.5}, "DISTILL.TEACHER"),
    ):
        with pytest.raises(InputError, match=complaint):
            student(path, **overrides)
    assert not Path("runs").exists()
