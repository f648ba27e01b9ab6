"""Refuses a fit that misses its budget or cannot be built, and names the remedies."""

import logging

from relgraph.common.errors import InputError
from relgraph.common.torch_hooks import TORCH_HOOKS
from relgraph.fitting.budget import in_words
from relgraph.fitting.fitted import Fit, gaps, graph_name
from relgraph.models.cost import MEASURES, layers_of, misfit
from relgraph.models.families import plan_of
from relgraph.models.families.factory import Factory
from relgraph.models.structures import Structure, UsersStructure, named_structure

log = logging.getLogger(__name__)


def judge(fit: Fit, met: bool, structure: Structure) -> None:
    match, unsuited = fit.given.match, _unsuited(fit, structure)
    if not met and not match.nearest and not (unsuited and match.metric in MEASURES):
        raise InputError(f"{_missed(fit)}; {_remedies(fit)}" + (unsuited and f". Also, {unsuited}"))
    if unsuited:
        raise InputError(unsuited)
    check_planned_cost(fit)
    name = f"{graph_name(fit)} {fit.model.family}"
    if not met:
        log.warning("%s %s; that is trained, as MATCH.NEAREST asks", name, _missed(fit))
    elif fit.method == "tight" and match.method == "stepwise":
        log.warning(
            "%s at %s: stepwise missed MATCH.TOLERANCE (%g), so the fit went on with tight",
            *(name, in_words(fit.budget.amounts), match.tolerance),
        )


def check_planned_cost(fit: Fit) -> None:
    """Where code that is not relgraph's could make the plan untrue, the built model is tried."""
    structure, is_factory = fit.given.model.structure, isinstance(plan_of(fit.model), Factory)
    may_peek = fit.model.tokens > 1 and fit.model.family != "gpt"
    if (
        may_peek
        or (structure and is_factory)
        or isinstance(named_structure(structure), UsersStructure)
    ):
        TORCH_HOOKS["audit"](fit)


def _unsuited(fit: Fit, structure: Structure) -> str:
    if not (reason := misfit(layers_of(fit.model), structure)):
        return ""
    remedy = (
        "a wider stem (RGRAPH.DIM_FIRST), wider stages or a larger budget, or fewer nodes "
        "(RGRAPH.GROUP_NUM)"
        if fit.graphs
        else f"another stem (RGRAPH.DIM_FIRST), or another structure than {graph_name(fit)}"
    )
    return f"at widths {list(fit.dim_list)}, {reason}; use {remedy}"


def _missed(fit: Fit) -> str:
    nearest = in_words({metric: fit.cost[metric] for metric in fit.budget.amounts})
    misses = ", ".join(f"{gap:+.2%}" for gap in gaps(fit).values())
    cannot_tilt = fit.given.match.metric == "both" and len(fit.dim_list) == 1
    return (
        f"cannot meet the budget of {in_words(fit.budget.amounts)}"
        + (", as a family with one width cannot tilt its stages" if cannot_tilt else "")
        + f": the nearest cost is {nearest} ({misses}), at widths {list(fit.dim_list)}"
    )


def _remedies(fit: Fit) -> str:
    match = fit.given.match
    is_noisy = match.metric in MEASURES and MEASURES[match.metric].is_noisy
    remedies = {
        "change the budget": True,
        f"raise MATCH.TOLERANCE ({match.tolerance:g})": True,
        "lower MATCH.MULTIPLE": match.multiple > 1,
        "set MATCH.SCALE_STEM true": fit.dim_first and not match.scale_stem,
        "match one metric only": match.metric == "both",
        f"set RGRAPH.UPPER {str(not fit.given.rgraph.upper).lower()}": not (
            is_noisy or match.metric == "both"
        ),
    }
    listed = ", ".join(words for words, applies in remedies.items() if applies)
    return f"{listed}, or set MATCH.NEAREST true to train that, and compare along the curve"
