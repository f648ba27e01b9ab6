# A wired ResNet-20
_BASE_: _base.yaml
MODEL:
  TYPE: resnet
  DEPTH: 20
RGRAPH:
  DIM_FIRST: 16
  DIM_LIST: [16, 32, 64]
