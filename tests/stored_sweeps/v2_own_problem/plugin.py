import torch.nn.functional as F

import relgraph


def huber(outputs, targets):
    return F.huber_loss(outputs[:, 0], targets, delta=10)


def near(outputs, targets):
    return ((outputs[:, 0] - targets).abs() < 10).float().mean().item()


relgraph.register_problem("huber", huber, {"near": (near, "max")})
