# EfficientNet-B0 wired by the paper's best graph
_BASE_: efficientnet_dense.yaml
RGRAPH:
  ENABLED: true
  SPARSITY: 0.350341
  P: 0.025772
  SEED_GRAPH: 2
