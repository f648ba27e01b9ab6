#!/usr/bin/env bash
# Run it in an empty folder.
set -euo pipefail

echo "name,file,generator,nodes,sparsity,p,graph_seed" > graphs.csv
for seed in 1 2 3 4 5 6; do
    relgraph search --cfg digits/search --out "learned-$seed.csv" RGRAPH.SEED_GRAPH "$seed"
    echo "learned-$seed,learned-$seed.csv" >> graphs.csv
    echo "random-$seed,,er,16,0.25,,$seed" >> graphs.csv
done
relgraph sweep --cfg digits/search --graphs graphs.csv --seeds 1 2 3 4 5 TENSORBOARD false
relgraph analyze runs --out report
