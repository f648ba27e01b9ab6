# A wired ResNet-20
_BASE_: ../cifar10/resnet.yaml
TRAIN:
  DATASET: cifar100
