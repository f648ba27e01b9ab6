from torch import nn

import relgraph


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x):
        return x * self.layer(x).sigmoid()


def gated(widths, image, classes):
    stem = nn.Linear(image[0] * image[1] * image[2], widths[0])
    return nn.Sequential(nn.Flatten(), stem, Gated(widths[0]), nn.Linear(widths[0], classes))


relgraph.register_model("gated", gated)
