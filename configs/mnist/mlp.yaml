# A wired MLP
_BASE_: ../digits/mlp.yaml
TRAIN:
  DATASET: mnist
  BATCH_SIZE: 128
RGRAPH:
  DIM_FIRST: 256
  DIM_LIST: [256]
