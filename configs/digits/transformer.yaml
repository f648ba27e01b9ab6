# A small Transformer on digits: an ordinary torch module, wired in its feed-forward layers
_BASE_: _base.yaml
MODEL:
  TYPE: transformer
  LAYERS: 2
RGRAPH:
  DIM_FIRST: 32
  DIM_LIST: [64]
OPTIM:
  OPTIMIZER: adamw
  BASE_LR: 0.005
  WEIGHT_DECAY: 0.05
