# A sweep: a grid over the learning rate and the starting width
_BASE_: ../digits/mlp.yaml
SWEEP:
  GRID:
    OPTIM.BASE_LR: [0.03, 0.1]
    RGRAPH.DIM_LIST: [[64], [128]]
