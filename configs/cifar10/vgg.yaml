# A wired VGG
_BASE_: _base.yaml
MODEL:
  TYPE: vgg
RGRAPH:
  DIM_LIST: [64, 128, 256, 512]
