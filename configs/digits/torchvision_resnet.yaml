# torchvision's ResNet-18 on digits, narrowed and wired
_BASE_: _base.yaml
MODEL:
  TYPE: torchvision_resnet
RGRAPH:
  DIM_LIST: [32, 32, 48, 48]
OPTIM:
  BASE_LR: 0.05
