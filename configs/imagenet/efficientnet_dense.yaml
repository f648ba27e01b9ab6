# The paper's baseline EfficientNet-B0
_BASE_: _base.yaml
TASK: efficientnet_imagenet
MODEL:
  TYPE: efficientnet
TRAIN:
  BATCH_SIZE: 512
OPTIM:
  BASE_LR: 0.2
  WEIGHT_DECAY: 5e-5
BN:
  ZERO_INIT_FINAL_GAMMA: false
RGRAPH:
  ENABLED: false
  DIM_LIST: [16, 24, 40, 80, 112, 192, 320]
  GROUP_NUM: 16
