# A sweep: an MLP, a CNN and a ResNet, dense and wired, at three budgets
SWEEP:
  CONFIGS: [../digits/mlp.yaml, ../digits/cnn.yaml, ../digits/resnet.yaml]
  BUDGETS: [500k, 1M, 2M]
  SEEDS: [1, 2, 3]
MATCH:
  METHOD: tight
  SCALE_STEM: true
