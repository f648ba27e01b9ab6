"""Every config key, with its type, default and meaning. `docs/config.md` is made from this.

The key `OPTIM.BASE_LR` is the attribute `config.optim.base_lr`. Defaults are part of stored runs'
identities (see `runs.identity`), so a released default never changes.
"""

from dataclasses import dataclass

from relgraph.arch.families import FAMILIES
from relgraph.arch.resnet import BRANCHES
from relgraph.config.keys import key
from relgraph.datasets.dataset import AUGMENTATIONS, HELD_OUT_NAMES
from relgraph.datasets.sources import SOURCES
from relgraph.graphs.graph import MAX_NODES

MAX_WIDTH = 100_000
MAX_BUDGET = 10**15
MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class ModelConfig:
    type: str = key("mlpnet", "The model family.", choices=FAMILIES.keys())
    layers: int = key(3, "Wired layers of an MLP or a CNN.", low=1, high=1000)
    depth: int = key(0, "Depth of a ResNet.", high=2000)
    block: str = key(
        "auto",
        "A ResNet's block. `auto` is `bottleneck` for large ResNets from depth 50, else `basic`.",
        choices=("auto", *BRANCHES),
    )
    form: str = key(
        "auto",
        "The CIFAR (`small`) or ImageNet (`large`) form. `auto` is `small` up to 64 pixels.",
        choices=("auto", "small", "large"),
    )
    num_classes: int = key(0, "Classes. 0 takes them from the data.", high=10**6)


@dataclass(frozen=True)
class GraphConfig:
    enabled: bool | None = key(
        None, "Wire the model by the graph. `auto` does so if any key of the graph is set."
    )
    dim_list: tuple[int, ...] = key((), "Width of each stage.", low=1, high=MAX_WIDTH)
    dim_first: int = key(0, "Width of the stem. 0 is the family's own.", high=MAX_WIDTH)
    stem_mode: str = key(
        "default", "`downsample` pools after a small CNN's stem.", choices=("default", "downsample")
    )
    upper: bool = key(True, "Fit at or above the budget; if false, at or below.")
    message_type: str = key("ws", "The graph's generator.", choices=("ws",))
    group_num: int = key(32, "Nodes of the graph.", low=2, high=MAX_NODES)
    sparsity: float = key(0.5, "The graph's density: its mean degree over its nodes.", high=1)
    p: float = key(0.0, "The chance that an edge is rewired.", high=1)
    seed_graph: int = key(1, "Seed of the graph.", high=MAX_SEED)
    keep_graph: bool = key(True, "Use one graph throughout; if false, one for each block.")
    seed_train_start: int = key(1, "First training seed.", high=MAX_SEED)
    seed_train_end: int = key(2, "One past the last training seed.", high=MAX_SEED + 1)


@dataclass(frozen=True)
class MatchConfig:
    metric: str = key("flops", "What to match.", choices=("flops", "params", "both"))
    method: str = key("stepwise", "The search for one metric.", choices=("stepwise", "tight"))
    target: int = key(
        0,
        "The budget, such as `4.1G`; in FLOPs for `both`. 0 takes it from a baseline.",
        high=MAX_BUDGET,
        magnitudes=True,
    )
    target_params: int = key(
        0, "The parameter budget that `both` needs beside TARGET.", high=MAX_BUDGET, magnitudes=True
    )
    baseline: str = key(
        "",
        "Take the budget from another config, or from `torchvision:NAME`. Empty: the dense twin.",
        path="file",
    )
    tolerance: float = key(0.02, "The largest gap accepted, as a share of the budget.", high=1)
    scale_stem: bool = key(False, "Let the stem's width scale with the stages.")


@dataclass(frozen=True)
class FittedConfig:
    """Written into a run's config, so that it is fitted again from the same start."""

    from_dim_list: tuple[int, ...] = key((), "The widths before fitting.", low=1, high=MAX_WIDTH)
    from_dim_first: int = key(0, "The stem before fitting.", high=MAX_WIDTH)
    to_dim_list: tuple[int, ...] = key(
        (), "FROM_DIM_LIST applies while RGRAPH.DIM_LIST equals this.", low=1, high=MAX_WIDTH
    )
    to_dim_first: int = key(
        0, "FROM_DIM_FIRST applies while RGRAPH.DIM_FIRST equals this.", high=MAX_WIDTH
    )


@dataclass(frozen=True)
class DataConfig:
    root: str = key(
        "", "Folder of the data. Empty is `~/.cache/relgraph`.", path="folder", scientific=False
    )
    download: bool = key(True, "Download a missing public data set.", scientific=False)
    channels: int = key(0, "Convert images to 1 or 3 channels. 0 keeps the data's.", high=10**6)
    augment: str = key(
        "auto", "Training augmentation. `auto` is the data set's.", choices=("auto", *AUGMENTATIONS)
    )
    holdout: float = key(0.1, "The share to evaluate on, where data has no held-out split.", high=1)
    split_seed: int = key(0, "Seed of that split.", high=MAX_SEED)
    cache_mb: int = key(
        2048, "Keep a split in memory if its pixels fit in this many megabytes.", scientific=False
    )


@dataclass(frozen=True)
class LoaderConfig:
    num_workers: int = key(
        4, "Processes that decode images too many to cache.", high=1024, scientific=False
    )
    pin_memory: bool = key(True, "Pin their batches, for faster copies to CUDA.", scientific=False)


@dataclass(frozen=True)
class TrainConfig:
    dataset: str = key("digits", "The data set.", choices=SOURCES.keys())
    im_size: int = key(0, "Side of the images, in pixels. 0 is the data set's.", high=4096)
    batch_size: int = key(128, "Images in a training step.", low=2)
    auto_match: bool = key(True, "Fit the widths to the budget; if false, use them as written.")
    eval_period: int = key(1, "Epochs between evaluations.", low=1, scientific=False)
    checkpoint_period: int = key(10, "Epochs between checkpoints.", low=1, scientific=False)
    auto_resume: bool = key(
        True, "Continue an unfinished run; if false, refuse to touch it.", scientific=False
    )


@dataclass(frozen=True)
class TestConfig:
    batch_size: int = key(200, "Images in an evaluation step.", low=1, scientific=False)
    split: str = key(
        "val", "Which to evaluate on, where data has both.", choices=HELD_OUT_NAMES.keys()
    )


@dataclass(frozen=True)
class OptimConfig:
    max_epoch: int = key(200, "Epochs of training.", low=1, high=10**6)
    base_lr: float = key(0.1, "The learning rate before the policy scales it.")
    lr_policy: str = key("cos", "How the rate falls.", choices=("cos", "steps", "exp"))
    steps: tuple[int, ...] = key((), "`steps`: the epochs at which it falls, as in `[0, 30, 60]`.")
    lr_mult: float = key(0.1, "`steps`: the factor at each of them.")
    gamma: float = key(0.1, "`exp`: the factor at each epoch.", high=1)
    warmup_epochs: int = key(0, "Epochs of linear warm-up.")
    warmup_factor: float = key(0.1, "The share of the rate at which warm-up starts.", high=1)
    momentum: float = key(0.9, "SGD's momentum.", high=1)
    dampening: float = key(0.0, "SGD's dampening.", high=1)
    nesterov: bool = key(True, "Use Nesterov momentum.")
    weight_decay: float = key(5e-4, "Weight decay, on every parameter.")


@dataclass(frozen=True)
class NormConfig:
    eps: float = key(1e-5, "Added to the variance.", low=1e-12, high=1)
    mom: float = key(0.1, "Momentum of the running statistics.", high=1)
    zero_init_final_gamma: bool = key(False, "Start the last norm of each residual branch at 0.")
    use_precise_stats: bool = key(True, "Estimate the statistics afresh before each evaluation.")
    num_samples_precise: int = key(
        1024, "Training images for that, rounded up to whole batches.", low=1
    )


@dataclass(frozen=True)
class CudnnConfig:
    benchmark: bool = key(False, "Let cuDNN time its algorithms and pick.", scientific=False)


@dataclass(frozen=True)
class Config:
    """An immutable, checked config. Make one with `load_config`."""

    task: str = key(
        "", "Names the study and its folder. Empty is `<data>-<family>`.", scientific=False
    )
    out_dir: str = key("runs", "Folder for the runs.", path="folder", scientific=False)
    device: str = key(
        "auto", "`cpu`, `cuda`, `cuda:1` or `mps`. `auto` tries CUDA, then MPS.", scientific=False
    )
    num_gpus: int = key(1, "Devices that train one run.", high=4096, scientific=False)
    tensorboard: bool = key(True, "Write TensorBoard events.", scientific=False)
    log_period: int = key(10, "Steps between looks at the loss.", low=1, scientific=False)
    log_dest: str = key(
        "stdout",
        "`file` writes progress to the run's log only.",
        choices=("stdout", "file"),
        scientific=False,
    )

    model: ModelConfig = ModelConfig()
    rgraph: GraphConfig = GraphConfig()
    match: MatchConfig = MatchConfig()
    data: DataConfig = DataConfig()
    data_loader: LoaderConfig = LoaderConfig()
    train: TrainConfig = TrainConfig()
    test: TestConfig = TestConfig()
    optim: OptimConfig = OptimConfig()
    bn: NormConfig = NormConfig()
    cudnn: CudnnConfig = CudnnConfig()
    fitted: FittedConfig = FittedConfig()
