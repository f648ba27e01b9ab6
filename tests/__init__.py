import os

import torch

# Before any test imports relgraph's back ends.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
