# A wired 3-layer CNN on digits
_BASE_: _base.yaml
MODEL:
  TYPE: cnn
  LAYERS: 3
RGRAPH:
  DIM_FIRST: 32
  DIM_LIST: [32, 64, 128]
