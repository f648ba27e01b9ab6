import torch

import relgraph

relgraph.register_optimizer("amsgrad", lambda groups, optim: torch.optim.Adam(groups, amsgrad=True))
