# The MLP wired by the paper's best graph
_BASE_: mlp_dense.yaml
RGRAPH:
  ENABLED: true
  SPARSITY: 0.128001
  P: 0.128063
  SEED_GRAPH: 4
