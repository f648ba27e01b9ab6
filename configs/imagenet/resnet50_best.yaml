# ResNet-50 wired by the paper's best graph
_BASE_: resnet50_dense.yaml
RGRAPH:
  ENABLED: true
  SPARSITY: 0.316271
  P: 0.073388
  SEED_GRAPH: 8
