# A wired three-stage EfficientNet on digits
_BASE_: _base.yaml
MODEL:
  TYPE: efficientnet
EFFICIENT_NET:
  DEPTHS: [1, 2, 1]
  WIDTHS: [16, 24, 40]
  EXP_RATIOS: [1, 4, 4]
  KERNELS: [3, 3, 3]
  STRIDES: [1, 1, 2]
  HEAD_W: 128
  EXPANSION: input
RGRAPH:
  DIM_LIST: [16, 24, 40]
