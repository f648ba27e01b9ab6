# A sweep: dense, a graph and all five structures, at four budgets
_BASE_: ../digits/mlp.yaml
SWEEP:
  STRUCTURES: [low_rank:0.5, monarch:2, random:0.25, set:0.25, rigl:0.25]
  BUDGETS: [800, 1600, 3200, 6400]
  SEEDS: [1, 2, 3, 4, 5]
OPTIM:
  MAX_EPOCH: 30
RGRAPH:
  GROUP_NUM: 8
  SPARSITY: 0.25
MATCH:
  METHOD: scale
  TOLERANCE: 0.04
  NEAREST: true
  SCALE_STEM: true
