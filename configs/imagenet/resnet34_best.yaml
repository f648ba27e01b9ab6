# ResNet-34 wired by the paper's best graph
_BASE_: resnet34_dense.yaml
RGRAPH:
  ENABLED: true
  SPARSITY: 0.138784
  P: 0.245008
  SEED_GRAPH: 3
