# A wired ResNet-8 on digits
_BASE_: _base.yaml
MODEL:
  TYPE: resnet
  DEPTH: 8
RGRAPH:
  DIM_FIRST: 16
  DIM_LIST: [16, 32, 64]
