# A sweep: an MLP, a CNN and a ResNet-8, dense and wired, at two budgets, on 16-pixel images
SWEEP:
  CONFIGS: [../cifar10/mlp_dense.yaml, ../cifar10/cnn.yaml, ../cifar10/resnet8.yaml]
  BUDGETS: [400k, 800k]
  SEEDS: [1, 2, 3]
TASK: ""
TRAIN:
  IM_SIZE: 16
  CHANNELS_LAST: true
OPTIM:
  MAX_EPOCH: 4
RGRAPH:
  ENABLED: true
  GROUP_NUM: 8
  SPARSITY: 0.375
  P: 0.2
MATCH:
  SCALE_STEM: true
