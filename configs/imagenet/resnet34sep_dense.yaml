# The paper's baseline separable ResNet-34
_BASE_: _base.yaml
TASK: resnet34sep_imagenet
MODEL:
  TYPE: resnet
  DEPTH: 34
  BLOCK: separable
RGRAPH:
  DIM_LIST: [64, 128, 256, 512]
