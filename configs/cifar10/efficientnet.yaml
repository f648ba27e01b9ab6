# A wired EfficientNet-B0, with two strides fewer for small images
_BASE_: _base.yaml
MODEL:
  TYPE: efficientnet
EFFICIENT_NET:
  STRIDES: [1, 1, 1, 2, 1, 2, 1]
  EXPANSION: input
RGRAPH:
  DIM_LIST: [16, 24, 40, 80, 112, 192, 320]
