# A sweep: 12 graphs and the baseline, two seeds each
_BASE_: ../digits/mlp.yaml
SWEEP:
  GRAPHS: ws16_12
  SEEDS: [1, 2]
