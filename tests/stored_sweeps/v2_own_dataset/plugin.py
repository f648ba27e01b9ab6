import torch
from torch.utils.data import TensorDataset

import relgraph


def points(root):
    # Eighths are exact, so the data is the same on every machine.
    inputs = (torch.arange(96 * 5).reshape(96, 5) ** 2 % 101 - 50) / 8
    return TensorDataset(inputs, inputs[:, :1] - inputs[:, 1:2])


relgraph.register_dataset("points", points, problem="regression")
