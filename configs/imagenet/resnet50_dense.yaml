# The paper's baseline ResNet-50
_BASE_: _base.yaml
TASK: resnet50_imagenet
MODEL:
  TYPE: resnet
  DEPTH: 50
  BLOCK: bottleneck
RGRAPH:
  DIM_LIST: [256, 512, 1024, 2048]
