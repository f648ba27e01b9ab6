from torch import nn

import relgraph


def own(widths, classes):
    (w,) = widths
    layers = nn.Linear(6, w), nn.ReLU(), nn.Linear(w, w), nn.ReLU(), nn.Linear(w, classes)
    return nn.Sequential(nn.Flatten(), *layers)


relgraph.register_model("own", own)
