"""The problems, by the names under which `common.scores` has their scores."""

from relgraph.common.forms import CLASSIFICATION, NEXT_TOKEN, REGRESSION, SEGMENTATION, Form
from relgraph.common.scores import scoring_of
from relgraph.datasets.dataset import Normalization
from relgraph.training.problems.classification import Classification
from relgraph.training.problems.next_token import NextToken
from relgraph.training.problems.problem import Problem
from relgraph.training.problems.regression import Regression
from relgraph.training.problems.segmentation import Segmentation
from relgraph.training.problems.users import UsersProblem

PROBLEMS: dict[str, type[Problem]] = {
    CLASSIFICATION: Classification,
    REGRESSION: Regression,
    NEXT_TOKEN: NextToken,
    SEGMENTATION: Segmentation,
}


def problem_of(form: Form | None, normalization: Normalization | None = None) -> Problem:
    kind = PROBLEMS.get(form.problem if form else CLASSIFICATION, UsersProblem)
    return kind(scoring_of(form), normalization or Normalization((), ()))


IMAGE_CLASSIFICATION = problem_of(None)
