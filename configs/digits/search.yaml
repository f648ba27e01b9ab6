# For `relgraph search`: learn a graph for the digits MLP
_BASE_: mlp.yaml
SEARCH:
  PORTION: 0.6
