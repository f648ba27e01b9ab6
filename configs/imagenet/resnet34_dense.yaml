# The paper's baseline ResNet-34
_BASE_: _base.yaml
TASK: resnet34_imagenet
MODEL:
  TYPE: resnet
  DEPTH: 34
  BLOCK: basic
RGRAPH:
  DIM_LIST: [64, 128, 256, 512]
