# A wired MobileNet V1
_BASE_: _base.yaml
MODEL:
  TYPE: mobilenet
RGRAPH:
  DIM_LIST: [32, 64, 128, 256, 512, 1024]
