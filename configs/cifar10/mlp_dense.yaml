# The paper's baseline MLP, width 512
_BASE_: _base.yaml
TASK: mlp_cifar10
MODEL:
  TYPE: mlpnet
  LAYERS: 3
OPTIM:
  MAX_EPOCH: 200
RGRAPH:
  ENABLED: false
  DIM_FIRST: 512
  DIM_LIST: [512]
  GROUP_NUM: 64
