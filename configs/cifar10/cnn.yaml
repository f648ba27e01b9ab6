# A wired 6-layer CNN
_BASE_: _base.yaml
MODEL:
  TYPE: cnn
  LAYERS: 6
RGRAPH:
  DIM_FIRST: 64
  DIM_LIST: [64, 128, 256]
