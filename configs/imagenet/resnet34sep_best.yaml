# The separable ResNet-34 wired by the paper's best graph
_BASE_: resnet34sep_dense.yaml
RGRAPH:
  ENABLED: true
  SPARSITY: 0.168515
  P: 0.342558
  SEED_GRAPH: 23
