# The digits MLP, for `relgraph robustness` to score with every way of adapting
_BASE_: mlp.yaml
ROBUSTNESS:
  ADAPT: [none, bn, entropy]
  BATCH_SIZE: 64
