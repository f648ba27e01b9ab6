# A wired MLP that predicts a quantity from a table; needs no download
MODEL:
  TYPE: mlpnet
  LAYERS: 2
RGRAPH:
  DIM_FIRST: 64
  DIM_LIST: [64]
  GROUP_NUM: 8
  SPARSITY: 0.375
  P: 0.2
MATCH:
  TOLERANCE: 0.04  # One channel more costs so small a model several percent.
DATA:
  HOLDOUT: 0.25
TRAIN:
  DATASET: diabetes
  BATCH_SIZE: 32
OPTIM:
  OPTIMIZER: adamw
  BASE_LR: 0.002
  WEIGHT_DECAY: 0.1
  MAX_EPOCH: 10
