# The paper's baseline 6-layer CNN
_BASE_: _base.yaml
TASK: cnn6_imagenet
MODEL:
  TYPE: cnn
  LAYERS: 6
RGRAPH:
  DIM_FIRST: 64
  DIM_LIST: [64, 128, 256]
