"""Each problem's offline config, cut down to a second."""

import relgraph

SMALL = {
    "sums/gpt": {"OPTIM.MAX_STEPS": 14, "OPTIM.EVAL_STEPS": 4, "OPTIM.WARMUP_STEPS": 2},
    "diabetes/mlp": {"OPTIM.MAX_EPOCH": 3},
    "digit_scenes/unet": {
        "OPTIM.MAX_EPOCH": 2,
        "TRAIN.PORTION": 0.1,
        "RGRAPH.DIM_LIST": [8, 16],
        "MATCH.TOLERANCE": 0.1,
    },
}
LEADS = {"sums/gpt": "test_loss", "diabetes/mlp": "rmse", "digit_scenes/unet": "miou"}


def small(name, overrides=None):
    return relgraph.load_config(name, {"DEVICE": "cpu"} | SMALL[name] | (overrides or {}))


def trained(name, overrides=None):
    (result,) = relgraph.train(small(name, overrides))
    return result
