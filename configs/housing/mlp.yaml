# An MLP on California's house values; DATA.ROOT is that table, or with DATA.TARGET any other
MODEL:
  TYPE: mlpnet
  LAYERS: 3
RGRAPH:
  DIM_FIRST: 128
  DIM_LIST: [128]
DATA:
  TARGET: median_house_value
TRAIN:
  DATASET: table
OPTIM:
  OPTIMIZER: adamw
  BASE_LR: 0.003
  WEIGHT_DECAY: 0.01
  MAX_EPOCH: 40
BN:
  NUM_SAMPLES_PRECISE: 20000
