# The CNN wired by the paper's best graph
_BASE_: cnn6_dense.yaml
RGRAPH:
  ENABLED: true
  SPARSITY: 0.170251
  P: 0.120983
  SEED_GRAPH: 13
