# A sweep: 16 graphs on an MLP of half the paper's width, for 6 epochs
_BASE_: ../cifar10/mlp_dense.yaml
TASK: mlp256_cifar10
OPTIM:
  MAX_EPOCH: 6
RGRAPH:
  DIM_FIRST: 256
  DIM_LIST: [256]
SWEEP:
  GRAPHS: ws64_16
  SEEDS: [1, 2, 3]
