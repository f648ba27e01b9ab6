# A narrow wired MobileNet V1 on digits, enlarged to 32 pixels for its five strides
_BASE_: _base.yaml
MODEL:
  TYPE: mobilenet
TRAIN:
  IM_SIZE: 32
RGRAPH:
  DIM_FIRST: 16
  DIM_LIST: [16, 16, 24, 32, 48, 64]
