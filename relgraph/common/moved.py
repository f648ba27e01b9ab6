"""A pickled module names its classes by their paths, so the paths of released ones keep working."""

import sys
from importlib import import_module
from types import ModuleType

_MOVED = {
    "arch.plan": {"Shape": "models.nodes.ImageShape"},
    "data.pixels": {"View": "loaders.pixels.View"},
    "nn.blocks": {"Gate": "nn.containers.GatedBlock", "Residual": "nn.containers.ResidualBlock"},
    "nn.gathered": {"Padding": "nn.layout.Padding"},
    "nn.pooling": {"MaxPool": "nn.backends.max_pool.FastMaxPool2d"},
    "workflows.trained": {"TrainedModel": "inference.trained.TrainedModel"},
    **{package: {} for package in ("arch", "data", "workflows")},
}


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if path := _MOVED[self.__name__.removeprefix("relgraph.")].get(name):
            module, _, attribute = path.rpartition(".")
            return getattr(import_module(f"relgraph.{module}"), attribute)
        raise AttributeError(name)


def keep_former_paths() -> None:
    sys.modules.update({f"relgraph.{name}": _FormerModule(f"relgraph.{name}") for name in _MOVED})
