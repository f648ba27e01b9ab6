from torch import nn

import relgraph


def cost(inputs, outputs, taps, rank):
    return {"flops": rank * (inputs + outputs), "acts": rank + outputs}


def thin(dense, rank):
    down = nn.Linear(dense.in_features, rank, bias=False)
    return nn.Sequential(down, nn.Linear(rank, dense.out_features, bias=False))


relgraph.register_structure("thin", cost, thin)
