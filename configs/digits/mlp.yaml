# A wired MLP on 8x8 digits; needs no download
_BASE_: _base.yaml
MODEL:
  TYPE: mlpnet
  LAYERS: 3
RGRAPH:
  DIM_FIRST: 128
  DIM_LIST: [128]
