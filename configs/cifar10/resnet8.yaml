# A wired ResNet-8, for small budgets
_BASE_: resnet.yaml
MODEL:
  DEPTH: 8
