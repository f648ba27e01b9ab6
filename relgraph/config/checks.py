"""Rules that span several keys."""

import logging
import re
from itertools import pairwise
from typing import Any

from relgraph.common.errors import InputError
from relgraph.config.keys import Bytes, Duration
from relgraph.config.schema import (
    KEYS,
    OPTIMIZERS,
    Config,
    DistillConfig,
    GraphConfig,
    MatchConfig,
    OptimConfig,
    RobustnessConfig,
)
from relgraph.graphs.generators import GRAPH_TYPES, reads_file
from relgraph.models.cost import METRICS
from relgraph.models.families import is_zoo

Values = dict[str, Any]

GENERATOR_KEYS = {"RGRAPH.GROUP_NUM", "RGRAPH.SPARSITY", "RGRAPH.P", "RGRAPH.COMMUNITIES"}
GRAPH_KEYS = GENERATOR_KEYS | {
    f"RGRAPH.{name}"
    for name in (
        "MESSAGE_TYPE",
        "SEED_GRAPH",
        "KEEP_GRAPH",
        "DIRECTED",
        "SHUFFLE",
        "CONTROL",
        "FILE",
    )
}
OF_ONE_FAMILY = (
    *("RGRAPH.DIM_LIST", "RGRAPH.DIM_FIRST", "MODEL.LAYERS", "MODEL.DEPTH", "MODEL.ARGS"),
    *("MODEL.BASE_DIM_LIST", "MODEL.BASE_DIM_FIRST"),
)


def laid_over(values: Values, layer: Values) -> Values:
    cleared = _budget_cleared(values, layer) | _graph_cleared(values, layer)
    if "OPTIM.MAX_EPOCH" in layer:
        cleared |= {"OPTIM.MAX_STEPS": 0, "OPTIM.EVAL_STEPS": 0}
    return values | cleared | _model_cleared(values, layer) | layer


def _value(values: Values, name: str) -> Any:
    return values.get(name, KEYS[name].default)


def _budget_cleared(values: Values, layer: Values) -> Values:
    metric, new_metric = (_value(v, "MATCH.METRIC") for v in (values, values | layer))
    if layer.get("MATCH.BASELINE") or layer.get("MATCH.TARGET") == 0:
        return {"MATCH.TARGET": 0, "MATCH.TARGET_PARAMS": 0}
    cleared: Values = {} if new_metric == "both" else {"MATCH.TARGET_PARAMS": 0}
    if layer.get("MATCH.TARGET"):
        return cleared | {"MATCH.BASELINE": ""}
    if (
        values.get("MATCH.TARGET")
        and {metric, new_metric} != {"flops", "both"}
        and metric != new_metric
    ):
        raise InputError(
            f"MATCH.TARGET {values['MATCH.TARGET']:,} was given for MATCH.METRIC {metric}; for "
            f"{new_metric}, set MATCH.TARGET too (0 takes it from the dense twin)"
        )
    return cleared


def _graph_cleared(values: Values, layer: Values) -> Values:
    cleared: Values = {}
    if layer.keys() & GRAPH_KEYS:
        cleared["RGRAPH.NAME"] = ""
    if layer.get("RGRAPH.FILE") and not reads_file(_value(values, "RGRAPH.MESSAGE_TYPE")):
        cleared["RGRAPH.MESSAGE_TYPE"] = "file"
    if "RGRAPH.MESSAGE_TYPE" in layer and not reads_file(layer["RGRAPH.MESSAGE_TYPE"]):
        cleared["RGRAPH.FILE"] = ""
    if layer.keys() & {"RGRAPH.ENABLED", "MODEL.BLOCK"}:
        cleared["RESNET.TRANS_FUN"] = None
    return cleared


def _model_cleared(values: Values, layer: Values) -> Values:
    """A structure and a graph take each other's place. A model of the zoo has its own widths."""
    cleared: Values = {}
    if layer.get("MODEL.STRUCTURE"):
        cleared |= {"RGRAPH.ENABLED": False, "RESNET.TRANS_FUN": None}
    if layer.get("RGRAPH.ENABLED"):
        cleared["MODEL.STRUCTURE"] = ""
    before, family = (_value(v, "MODEL.TYPE") for v in (values, values | layer))
    if family != before and (is_zoo(family) or is_zoo(before)):
        cleared |= {name: KEYS[name].default for name in OF_ONE_FAMILY}
    return cleared


log = logging.getLogger(__name__)

MAX_SEEDS = 10_000
MIN_NANOSECONDS = 1000
NO_VALIDATION = (
    "TRAIN.VALIDATE needs examples to spare, or data with both a val and a test split; set "
    "TRAIN.PORTION, to 0.9 say, or turn it off"
)
_OWN_FIELDS = {
    "steps": ("steps", "lr_mult"),
    "exp": ("gamma",),
    "sgd": ("momentum", "dampening"),
    "adamw": ("beta1", "beta2"),
}


def check_config(config: Config) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", config.device.lower()):
        raise InputError(f"DEVICE is {config.device!r}; use auto, cpu, cuda, cuda:N or mps")
    if config.rgraph.file and not reads_file(config.rgraph.message_type):
        raise InputError(
            f"RGRAPH.FILE is set, but RGRAPH.MESSAGE_TYPE {config.rgraph.message_type} reads no "
            "file; set that to file"
        )
    _check_seeds(config.rgraph)
    _check_budget(config.match)
    _check_optimizer(config.optim)
    if config.train.validate and config.train.portion == 1 and not _may_have_val(config):
        raise InputError(NO_VALIDATION)
    model = config.model
    if model.structure and config.rgraph.enabled:
        raise InputError("MODEL.STRUCTURE takes the place of a graph; set RGRAPH.ENABLED false")
    if (model.base_dim_list or model.base_dim_first) and model.parameterization != "mup":
        raise InputError("MODEL.BASE_DIM_LIST and BASE_DIM_FIRST need MODEL.PARAMETERIZATION mup")
    if config.distill != DistillConfig() and not config.distill.teacher:
        raise InputError("DISTILL.TEMPERATURE and DISTILL.WEIGHT need DISTILL.TEACHER")
    _check_robustness(config.robustness)
    if config.train.partial_weights and not config.train.weights:
        raise InputError("TRAIN.PARTIAL_WEIGHTS needs TRAIN.WEIGHTS")


def _may_have_val(config: Config) -> bool:
    return config.train.dataset not in ("digits", "mnist", "fashion_mnist")


def warn_of_idle_graph_keys(config: Config, since_enabled: set[str], overrides: Values) -> None:
    """A file may well hold idle keys, but whoever sets one on top of it expects an effect."""
    rgraph = config.rgraph
    if not rgraph.enabled:
        if names := ", ".join(sorted(since_enabled & GRAPH_KEYS)):
            model = config.model.structure or "a dense model"
            log.warning("%s has no effect on %s; set RGRAPH.ENABLED true", names, model)
        return
    heeded = {f"RGRAPH.{name}" for name in GRAPH_TYPES[rgraph.message_type].keys}
    idle = (GENERATOR_KEYS | (set() if rgraph.shuffle else {"RGRAPH.SEED_GRAPH"})) - heeded
    for name in sorted(overrides.keys() & idle):
        log.warning("%s has no effect on RGRAPH.MESSAGE_TYPE %s", name, rgraph.message_type)


def _check_seeds(rgraph: GraphConfig) -> None:
    start, end = rgraph.seed_train_start, rgraph.seed_train_end
    if not 0 < end - start <= MAX_SEEDS:
        raise InputError(
            f"seeds run from RGRAPH.SEED_TRAIN_START ({start}) up to, not including, "
            f"RGRAPH.SEED_TRAIN_END ({end}); set the end from {start + 1} to {start + MAX_SEEDS}"
        )


def _check_robustness(robustness: RobustnessConfig) -> None:
    if not robustness.severities:
        raise InputError("ROBUSTNESS.SEVERITIES is empty")
    # Its columns must be no other study's, nor those of the clean errors.
    if not re.fullmatch(r"(?i)(?!(top1|top5|val|ema)$)[a-z0-9]+", robustness.name):
        raise InputError(
            "ROBUSTNESS.NAME must be letters and digits, and not top1, top5, val or ema"
        )


def check_unit(budget: int, metric: str) -> None:
    if isinstance(budget, Duration) and metric != "latency":
        raise InputError(f"the budget {budget} is a time; set MATCH.METRIC latency")
    if isinstance(budget, Bytes) and metric in (*METRICS, "both", "latency"):
        raise InputError(f"the budget {budget} is in bytes; set MATCH.METRIC memory")
    if metric == "latency" and 0 < budget < MIN_NANOSECONDS:
        raise InputError(f"the budget {int(budget)} needs its unit, as in {int(budget)}ms")


def _check_budget(match: MatchConfig) -> None:
    if match.baseline and (match.target or match.target_params):
        raise InputError("MATCH.TARGET and MATCH.BASELINE both give the budget; keep one of them")
    if match.metric == "both" and bool(match.target) != bool(match.target_params):
        raise InputError(
            "MATCH.METRIC both needs two numbers: MATCH.TARGET in FLOPs and MATCH.TARGET_PARAMS"
        )
    if match.metric != "both" and match.target_params:
        raise InputError(
            f"MATCH.TARGET_PARAMS is for MATCH.METRIC both; for {match.metric}, use MATCH.TARGET"
        )


def _check_optimizer(optim: OptimConfig) -> None:
    if optim.lr_policy == "steps" and not optim.steps:
        raise InputError("OPTIM.LR_POLICY steps needs OPTIM.STEPS, such as [0, 30, 60]")
    if any(earlier >= later for earlier, later in pairwise(optim.steps)):
        raise InputError(f"OPTIM.STEPS must rise, unlike {list(optim.steps)}")
    if optim.nesterov and optim.dampening:
        raise InputError("OPTIM.DAMPENING needs OPTIM.NESTEROV false")
    if optim.eval_steps and not optim.max_steps:
        raise InputError("OPTIM.EVAL_STEPS needs OPTIM.MAX_STEPS; TRAIN.EVAL_PERIOD counts epochs")
    if optim.warmup_steps and optim.warmup_epochs:
        raise InputError("OPTIM.WARMUP_STEPS and OPTIM.WARMUP_EPOCHS are both set; keep one")
    if 0 < optim.max_steps <= optim.warmup_steps:
        log.warning("OPTIM.WARMUP_STEPS reach beyond the run's last step")
    if optim.max_steps and optim.lr_policy == "steps":
        log.warning("OPTIM.STEPS count passes over the data, also under OPTIM.MAX_STEPS")
    if max(optim.warmup_epochs, *optim.steps, 0) >= optim.max_epoch and not optim.max_steps:
        log.warning("OPTIM.WARMUP_EPOCHS or OPTIM.STEPS reach beyond the run's last epoch")
    heeded = OPTIMIZERS if OPTIMIZERS[optim.optimizer].make else [optim.optimizer]
    for owner, fields in _OWN_FIELDS.items():
        for field in () if owner in (optim.lr_policy, *heeded) else fields:
            if getattr(optim, field) != getattr(OptimConfig, field):
                log.warning("OPTIM.%s has no effect, since it is for %s only", field.upper(), owner)


def check_batch_splits(config: Config, ranks: int) -> None:
    batch, pieces = config.train.batch_size, ranks * config.train.accumulate
    if batch % pieces or batch < 2 * pieces:
        raise InputError(
            f"TRAIN.BATCH_SIZE {batch} does not split evenly, in twos at least, over {ranks} "
            f"rank(s) and TRAIN.ACCUMULATE {config.train.accumulate}; "
            f"use {max(2, round(batch / pieces)) * pieces}"
        )
