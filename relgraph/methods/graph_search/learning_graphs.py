"""Learns a graph from the training images. The held-out ones play no part."""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch

from relgraph.common.arguments import public
from relgraph.common.errors import InputError
from relgraph.common.scores import IMAGE_SCORING, LOSS
from relgraph.common.seeding import keyed_seed
from relgraph.config.checks import check_batch_splits
from relgraph.config.length import Length
from relgraph.config.schema import Config
from relgraph.config.space import untuned
from relgraph.config.tree import updated
from relgraph.datasets.dataset import Dataset
from relgraph.fitting.fitted import Fit
from relgraph.fitting.fitter import fit as fit_config
from relgraph.graphs.generators import erdos_renyi
from relgraph.graphs.graph import Graph
from relgraph.graphs.transforms import strongest_connected
from relgraph.loaders.batches import TrainBatches
from relgraph.loaders.loader import Loader
from relgraph.loaders.reading import portions, read_dataset
from relgraph.methods.graph_search.gates import GateLearner, Gates
from relgraph.models.structures import wired_by
from relgraph.nn.build import build
from relgraph.training.evaluation import evaluate
from relgraph.training.loop import Diverged, Progress, Sink
from relgraph.training.runtime import pick_device, training_setup
from relgraph.training.unsaved import unsaved_loop


@public
def search(config: Config) -> Graph:
    """Learn a connected graph with the nodes and the density that the config's `RGRAPH` keys give.

    `RGRAPH.SEED_GRAPH` seeds the search.
    """
    config, rgraph = _checked(config), config.rgraph
    chance = erdos_renyi(rgraph.group_num, rgraph.sparsity, rgraph.seed_graph)
    nodes, edges = chance.nodes, len(chance.edges)
    if not nodes - 1 <= edges < math.comb(nodes, 2):
        raise InputError(
            f"RGRAPH.SPARSITY gives {edges} edges, but a search over {nodes} nodes needs from "
            f"{nodes - 1} to {math.comb(nodes, 2) - 1}"
        )
    # The widths are those that any graph of this density is fitted to.
    fit, device = fit_config(config, chance), pick_device(config.device)
    if fit.data.form:
        raise InputError("a search learns its graph from image classification only")
    gates = Gates(nodes, edges, device)
    with training_setup(device, config):
        _learn(fit, gates, keyed_seed(rgraph.seed_graph, "search"), device)
    scores = gates.symmetric(gates.scores.detach()).cpu().numpy()
    return strongest_connected(scores, edges, rgraph.name or f"learned-{rgraph.seed_graph}")


def _checked(config: Config) -> Config:
    unsupported = {
        "RGRAPH.ENABLED": config.rgraph.enabled is False,
        "RGRAPH.DIRECTED": config.rgraph.directed,
        "RGRAPH.FILE": config.rgraph.file,
        "RGRAPH.CONTROL": config.rgraph.control != "none",
        "RGRAPH.KEEP_GRAPH": not config.rgraph.keep_graph,
        "TRAIN.WEIGHTS": config.train.weights,
        "DISTILL.TEACHER": config.distill.teacher,
        "NUM_GPUS": config.num_gpus > 1,
        "MODEL.PARAMETERIZATION": config.model.parameterization != "paper",
    }
    for name in (name for name, is_set in unsupported.items() if is_set):
        raise InputError(f"a search learns one undirected graph, alone and anew; unset {name}")
    check_batch_splits(config, 1)
    plain = {"OPTIM.EMA_DECAY": 0, "TRAIN.COMPILE": False, "TRAIN.CUDA_GRAPHS": False}
    return updated(untuned(config), plain)


def _learn(fit: Fit, gates: Gates, seed: int, device: torch.device) -> None:
    config = fit.given
    for_weights, for_gates = _portions(config, read_dataset(config, fit.data))
    loader = Loader(
        updated(config, {"TRAIN.PORTION": 1, "TRAIN.VALIDATE": False}), fit.data, device
    )
    data = loader.data(for_weights)
    others = loader.data(for_gates).train
    assert isinstance(others, TrainBatches)
    assert isinstance(data.train, TrainBatches)
    others = replace(others, normalize=data.train.normalize)
    gate_seed = keyed_seed(seed, "gates")
    gate_batches = (b for epoch in itertools.count() for b in others.epoch(gate_seed, epoch))

    complete = wired_by([Graph(np.ones((gates.nodes,) * 2))])
    model = build(fit.model, complete, config.bn, seed).to(device)
    steps = Length(config.optim, len(data.train)).steps
    learner = GateLearner(model, config, gates, gate_batches, steps)
    sinks = [_Printer(gates)] if config.log_dest == "stdout" else []
    try:
        unsaved_loop(
            learner, data.train, seed, lambda _: evaluate(model, data.test or ()), sinks
        ).run()
    except Diverged as error:
        raise InputError(f"the search diverged: {error}; lower OPTIM.BASE_LR") from None


def _portions(config: Config, dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Both are scored on the gates' images."""
    train, _ = portions(config, dataset)
    parts = train.divided(1 - config.search.portion, config.data.split_seed)
    if (fewest := min(map(len, parts))) < config.train.batch_size:
        raise InputError(
            f"SEARCH.PORTION {config.search.portion:g} leaves {fewest} images on one side, fewer "
            f"than TRAIN.BATCH_SIZE ({config.train.batch_size}); change either"
        )
    weights, gates = (
        replace(dataset, train=part, test=parts[1], validation=None) for part in parts
    )
    return weights, gates


class _Printer(Sink):
    def __init__(self, gates: Gates) -> None:
        self.gates = gates

    def on_epoch(self, progress: Progress) -> None:
        record, values = progress.history[-1], self.gates.matrix[self.gates.pairs]
        if record["epoch"] and LOSS in record:
            settled = values.topk(self.gates.edges).values.mean()
            lead = IMAGE_SCORING.lead.show(record[IMAGE_SCORING.lead.name])
            print(
                f"epoch {record['epoch']}: loss {record['train_loss']:.4f}, error on the gates' "
                f"images {lead}, the leading gates are {settled:.0%} open",
                flush=True,
            )
