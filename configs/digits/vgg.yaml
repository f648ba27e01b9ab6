# A narrow wired VGG on digits
_BASE_: _base.yaml
MODEL:
  TYPE: vgg
OPTIM:
  BASE_LR: 0.05
RGRAPH:
  DIM_FIRST: 16
  DIM_LIST: [16, 24, 32, 32]
