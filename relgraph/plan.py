"""These are the parts from which a model family is written; see `relgraph.register_family`."""

from relgraph.models.plans import Activation as Activation
from relgraph.models.plans import AveragePool as AveragePool
from relgraph.models.plans import Conv as Conv
from relgraph.models.plans import Dropout as Dropout
from relgraph.models.plans import Flatten as Flatten
from relgraph.models.plans import Gate as Gate
from relgraph.models.plans import Linear as Linear
from relgraph.models.plans import MaxPool as MaxPool
from relgraph.models.plans import ModelSpec as ModelSpec
from relgraph.models.plans import Node as Node
from relgraph.models.plans import Norm as Norm
from relgraph.models.plans import Residual as Residual
from relgraph.models.plans import Slot as Slot
from relgraph.models.plans import chain as chain
from relgraph.models.plans import normed as normed
from relgraph.models.plans import pooled_head as pooled_head
from relgraph.models.plans import stages as stages

__all__ = [name for name in dir() if not name.startswith("_")]
