"""The problems, by the names under which `runs.scores` has their scores."""

from relgraph.runs.scores import DEFAULT_PROBLEM
from relgraph.training.problems.classification import Classification
from relgraph.training.problems.problem import Problem

PROBLEMS: dict[str, Problem] = {"classification": Classification()}
PROBLEM = PROBLEMS[DEFAULT_PROBLEM]
