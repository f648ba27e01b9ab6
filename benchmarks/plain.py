"""The plain loop, as most research code has it. Of relgraph it takes only the model's layout.

Each image is augmented on its own in a DataLoader, a dense weight is multiplied by a mask, all is
fp32, and every step reads its loss.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset

import relgraph
from relgraph.nn.wired import WiredLayer

PAD = 4


class Augmented(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = (self.images[index].astype(np.float32) - 125) / 63
        flip, top, left = torch.randint(2 * PAD + 1, (3,)).tolist()
        padded = np.pad(image[:, :, :: 1 if flip % 2 else -1], ((0, 0), (PAD, PAD), (PAD, PAD)))
        _, height, width = image.shape
        return padded[:, top : top + height, left : left + width].copy(), self.labels[index]


def masked_model(fit):
    model = relgraph.build_model(fit)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, WiredLayer):
            dense = layer.to_dense()
            model.set_submodule(name, prune.custom_from_mask(dense, "weight", dense.weight != 0))
    return model


def steps(fit, images, labels, device, workers):
    """Takes a step each time that it is advanced."""
    model: nn.Module = masked_model(fit).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True)
    loader = DataLoader(
        Augmented(images, labels),
        fit.config.train.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
        pin_memory=device.type == "cuda",
    )
    while True:
        for batch, targets in loader:
            loss = F.cross_entropy(model(batch.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()
