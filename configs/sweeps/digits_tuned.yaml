# A sweep: an MLP and a CNN, dense, wired and of low rank, equally tuned at one budget
SWEEP:
  CONFIGS: [../digits/mlp.yaml, ../digits/cnn.yaml]
  STRUCTURES: [low_rank:0.25]
  BUDGETS: [60k]
  SEEDS: [1, 2, 3, 4, 5]
TUNE:
  TRIALS: 6
RGRAPH:
  ENABLED: true
  GROUP_NUM: 8
MATCH:
  METHOD: scale
  SCALE_STEM: true
