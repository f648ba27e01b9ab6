# A sweep: the paper's MLPs at a sixteenth of their FLOPs, against rivals of the graph's density
_BASE_: ../cifar10/mlp_best.yaml
TASK: mlp128_cifar10
TRAIN:
  IM_SIZE: 16
  EVAL_PERIOD: 10
OPTIM:
  MAX_EPOCH: 100
RGRAPH:
  DIM_FIRST: 128
  DIM_LIST: [128]
SWEEP:
  STRUCTURES: [low_rank:0.143, monarch:16, rigl:0.143]
  CONTROLS: [mask]
  SEEDS: [1, 2, 3, 4, 5]
