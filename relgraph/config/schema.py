"""Every config key, with its type, default and meaning. `docs/config.md` is made from this.

The key `OPTIM.BASE_LR` is the attribute `config.optim.base_lr`. A key that can change a result also
needs a line in `runs/frozen_defaults.yaml`, which keeps stored runs' identities as they are.
"""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import yaml
from yacs.config import CfgNode

from relgraph.common.problems import SCORINGS
from relgraph.config.keys import Key, data_key, key, settled_key
from relgraph.datasets.dataset import AUGMENTATIONS, HELD_OUT_NAMES
from relgraph.datasets.images import DEFAULT_FOLDER
from relgraph.datasets.sources import SOURCES
from relgraph.graphs.files import LAYOUTS
from relgraph.graphs.generators import GRAPH_TYPES
from relgraph.graphs.graph import MAX_NODES
from relgraph.models.cost import BUDGET_METRICS
from relgraph.models.families import BRANCHES, FAMILIES, arguments_text, family_name
from relgraph.models.structures import structure_name


class OptimizerKind(NamedTuple):
    like: str
    """`sgd` or `adamw`: whose rule `mup` follows."""
    make: Callable[..., Any] | None = None
    """A user's, from parameter groups and the `OPTIM` keys."""


OPTIMIZERS = {"sgd": OptimizerKind("sgd"), "adamw": OptimizerKind("adamw")}


MAX_WIDTH = 100_000
MAX_BUDGET = 10**15
MAX_SEED = 2**32 - 1
BACKENDS = ("auto", "kernel", "triton", "gather", "masked")
CONTROLS = ("mask", "shuffle", "unfitted")


@dataclass(frozen=True)
class ModelConfig:
    type: str = settled_key(
        "mlpnet",
        "The family, or `timm:NAME` or `torchvision:NAME` of [the zoo](models.md#the-zoo).",
        choices=FAMILIES.keys(),
        spelling=family_name,
    )
    structure: str = key(
        "",
        "A [structure](structures.md) in place of a graph, such as `low_rank:0.25`.",
        spelling=structure_name,
    )
    wire_attention: bool = settled_key(False, "Wire the projections of attention too.")
    args: str = settled_key(
        "", "For a constructor of the zoo, as in `depth=4, patch_size=4`.", spelling=arguments_text
    )
    layers: int = settled_key(
        3, "Wired layers of an MLP or a CNN; a Transformer's blocks.", low=1, high=1000
    )
    depth: int = settled_key(0, "Depth of a ResNet.", high=2000)
    block: str = settled_key(
        "auto",
        "A ResNet's block. `auto` is `bottleneck` for large ResNets from depth 50, else `basic`.",
        choices=("auto", *BRANCHES),
    )
    form: str = settled_key(
        "auto",
        "The CIFAR (`small`) or ImageNet (`large`) form. `auto` is `small` up to 64 pixels.",
        choices=("auto", "small", "large"),
    )
    num_classes: int = settled_key(0, "Classes. 0 takes them from the data.", high=10**6)
    parameterization: str = key(
        "paper",
        "[`mup`](tuning.md#one-recipe-for-all-widths) scales initial weights and rates by width "
        "and density.",
        choices=("paper", "mup"),
    )
    base_dim_list: tuple[int, ...] = key(
        (), "`mup`: the widths that the recipe is for. Empty: as written.", low=1, high=MAX_WIDTH
    )
    base_dim_first: int = key(0, "`mup`: its stem. 0: as written.", high=MAX_WIDTH)
    heads: int = settled_key(4, "A GPT's heads of attention.", low=1, high=1024)


@dataclass(frozen=True)
class EfficientNetConfig:
    depths: tuple[int, ...] = settled_key(
        (), "Blocks in each stage. Empty lists are B0's.", low=1, high=100
    )
    widths: tuple[int, ...] = settled_key(
        (), "The widths from which a `fixed` expansion is taken.", low=1, high=MAX_WIDTH
    )
    exp_ratios: tuple[int, ...] = settled_key((), "Expansion ratio of each stage.", low=1, high=100)
    kernels: tuple[int, ...] = settled_key((), "Depthwise kernel of each stage.", low=1, high=99)
    strides: tuple[int, ...] = settled_key((), "Stride of each stage.", low=1, high=16)
    expansion: str = settled_key(
        "fixed",
        "A wired block expands to WIDTHS times the ratio (`fixed`, as in the paper), or to its "
        "`input` times the ratio, as a dense block does.",
        choices=("fixed", "input"),
    )
    head_w: int = settled_key(1280, "Width of the head.", low=1, high=MAX_WIDTH)
    se_enabled: bool = settled_key(True, "Use squeeze-excitation.")
    se_ratio: float = settled_key(0.25, "Its width, as a share of the block's input.", high=100)
    act_fun: str = settled_key("swish", "The activation.", choices=("swish", "relu"))
    dc_ratio: float = settled_key(0.0, "The chance that a residual branch is dropped.", high=1)
    dropout_ratio: float = settled_key(0.0, "Dropout before the classifier.", high=1)


@dataclass(frozen=True)
class GraphConfig:
    enabled: bool | None = settled_key(
        None, "Wire the model by the graph. `auto` does so if any key of the graph is set."
    )
    dim_list: tuple[int, ...] = settled_key((), "Width of each stage.", low=1, high=MAX_WIDTH)
    dim_first: int = settled_key(0, "Width of the stem. 0 is the family's own.", high=MAX_WIDTH)
    stem_mode: str = settled_key(
        "default", "`downsample` pools after a small CNN's stem.", choices=("default", "downsample")
    )
    upper: bool = settled_key(True, "Fit at or above the budget; if false, at or below.")
    message_type: str = settled_key("ws", "Where the graph comes from.", choices=GRAPH_TYPES.keys())
    group_num: int = settled_key(32, "Nodes of the graph.", low=2, high=MAX_NODES)
    sparsity: float = settled_key(
        0.5, "The graph's density: its mean degree over its nodes.", high=1
    )
    p: float = settled_key(
        0.0, "`ws`: the chance of rewiring. `communities`: the share of edges between them.", high=1
    )
    communities: int = settled_key(4, "`communities`: how many.", low=1, high=MAX_NODES)
    seed_graph: int = settled_key(1, "Seed of the graph.", high=MAX_SEED)
    keep_graph: bool = settled_key(True, "Use one graph throughout; if false, one for each block.")
    directed: bool | None = settled_key(
        None, "Give edges a direction. `auto` follows the file; generated graphs have none."
    )
    shuffle: bool = settled_key(False, "Rewire the graph at random, keeping every node's degree.")
    control: str = settled_key(
        "none", "Train a [control](sweeps.md#controls) for the graph.", choices=("none", *CONTROLS)
    )
    backend: str = key(
        "auto",
        "How wired layers [multiply](performance.md#back-ends). It changes only rounding.",
        choices=BACKENDS,
        scientific=False,
    )
    file: str = settled_key("", "The graph's file, for `file` and the connectomes.", path="file")
    file_layout: str = settled_key(
        "auto", "How to read a table whose form is in doubt.", choices=LAYOUTS
    )
    threshold: float = settled_key(
        0.0, "A file's edge needs a weight of more than this size.", high=1e30
    )
    weight: str = settled_key("", "The column or attribute of the file that holds the weights.")
    name: str = key("", "A label for the graph, in folder names and results.", scientific=False)
    save_graph: bool = key(False, "Also save the graph as GraphML and a picture.", scientific=False)
    seed_train_start: int = settled_key(1, "First training seed.", high=MAX_SEED)
    seed_train_end: int = settled_key(2, "One past the last training seed.", high=MAX_SEED + 1)


@dataclass(frozen=True)
class MatchConfig:
    metric: str = settled_key("flops", "What to match.", choices=BUDGET_METRICS)
    method: str = settled_key(
        "stepwise", "The search for one metric.", choices=("stepwise", "tight", "scale")
    )
    target: int = settled_key(
        0,
        "The budget, such as `4.1G` or `2ms`; in FLOPs for `both`. 0 takes it from a baseline.",
        high=MAX_BUDGET,
        magnitudes=True,
    )
    target_params: int = settled_key(
        0, "The parameter budget that `both` needs beside TARGET.", high=MAX_BUDGET, magnitudes=True
    )
    baseline: str = settled_key(
        "",
        "Take the budget from another config, or a model of the zoo. Empty: the dense twin.",
        path="file",
    )
    tolerance: float = settled_key(
        0.02, "The largest gap accepted, as a share of the budget.", high=1
    )
    scale_stem: bool = settled_key(False, "Let the stem's width scale with the stages.")
    multiple: int = settled_key(1, "Make every fitted width a multiple of this.", low=1, high=1024)
    nearest: bool = settled_key(False, "Where no widths meet the tolerance, train the nearest.")


@dataclass(frozen=True)
class MeasureConfig:
    """For [latency and memory](costs.md)."""

    batch_size: int = key(0, "Examples in a batch. 0 is one rank's in training.", scientific=False)
    threads: int = key(0, "CPU threads. 0 is torch's choice.", high=4096, scientific=False)


@dataclass(frozen=True)
class FittedConfig:
    """Lets a run's `config.yaml` ask for the same fit again. Only the fitter reads these keys."""

    from_dim_list: tuple[int, ...] = settled_key(
        (), "The widths before fitting.", low=1, high=MAX_WIDTH
    )
    from_dim_first: int = settled_key(0, "The stem before fitting.", high=MAX_WIDTH)
    to_dim_list: tuple[int, ...] = settled_key(
        (), "FROM_DIM_LIST applies while RGRAPH.DIM_LIST equals this.", low=1, high=MAX_WIDTH
    )
    to_dim_first: int = settled_key(
        0, "FROM_DIM_FIRST applies while RGRAPH.DIM_FIRST equals this.", high=MAX_WIDTH
    )
    measured: str = settled_key("", "What a measured fit found, so that it is not measured again.")


@dataclass(frozen=True)
class DataConfig:
    root: str = data_key(
        "", "Folder of the data. Empty is `~/.cache/relgraph`.", path="folder", scientific=False
    )
    download: bool = data_key(True, "Download a missing public data set.", scientific=False)
    channels: int = data_key(
        0, "Convert images to 1 or 3 channels. 0 keeps the data's.", high=10**6
    )
    augment: str = data_key(
        "auto", "Training augmentation. `auto` is the data set's.", choices=("auto", *AUGMENTATIONS)
    )
    holdout: float = data_key(
        0.1, "The share to evaluate on, where data has no held-out split.", high=1
    )
    split_seed: int = data_key(0, "Seed of that split.", high=MAX_SEED)
    cache_mb: int = data_key(
        2048, "Keep a split in memory if its pixels fit in this many megabytes.", scientific=False
    )
    disk_cache: str = key(
        "",
        f"Folder for [decoded images](data.md#the-disk-cache). Empty is `{DEFAULT_FOLDER}`.",
        path="folder",
        scientific=False,
    )
    disk_cache_mb: int = key(10_240, "Its cap in megabytes. 0 is off.", scientific=False)
    problem: str = data_key(
        "auto",
        "The [problem](problems.md). `auto` is the data's own.",
        choices=ChainMap[str, Any](SCORINGS, {"auto": None}).keys(),
        settled=True,
    )
    context: int = data_key(64, "`text`: the tokens that a model sees at once.", low=1, high=2**16)
    target: str = data_key("", "`table`: the column to predict.")
    ignore: tuple[str, ...] = data_key((), "`table`: columns to leave out, such as an id.")
    categorical: tuple[str, ...] = data_key((), "`table`: columns whose numbers are codes.")
    decimal: str = data_key(
        "auto",
        "`table`: its decimal mark, where the cells leave a doubt.",
        choices=("auto", "point", "comma"),
        scientific=False,
    )


@dataclass(frozen=True)
class LoaderConfig:
    backend: str = data_key(
        "pillow", "What decodes image files; see [DALI](data.md#dali).", choices=("pillow", "dali")
    )
    num_workers: int = data_key(
        4, "Processes that decode images too many to cache.", high=1024, scientific=False
    )
    pin_memory: bool = data_key(
        True, "Pin their batches, for faster copies to CUDA.", scientific=False
    )


@dataclass(frozen=True)
class TrainConfig:
    dataset: str = data_key("digits", "The data set.", choices=SOURCES.keys())
    im_size: int = data_key(0, "Side of the images, in pixels. 0 is the data set's.", high=4096)
    batch_size: int = data_key(128, "Examples in a training step, over all ranks.", low=2)
    auto_match: bool = settled_key(
        True, "Fit the widths to the budget; if false, use them as written."
    )
    portion: float = data_key(
        1.0, "The share of each training class to train on.", low=1e-6, high=1
    )
    validate: bool = data_key(False, "Choose by [validation data](tuning.md#three-splits).")
    accumulate: int = key(1, "Take each batch in so many pieces, to save memory.", low=1)
    label_smoothing: float = key(0.0, "The share of a label spread over all classes.", high=1)
    mixup_alpha: float = data_key(0.0, "Strength of mixup. 0 is off.")
    cutmix_alpha: float = data_key(0.0, "Strength of cutmix. With both, a coin decides each step.")
    mixed_precision: str = key(
        "false",
        "`true` takes bf16 where the hardware has it, else fp16 on a GPU and fp32 on a CPU.",
        choices=("false", "true", "bf16", "fp16"),
    )
    channels_last: bool = key(False, "Keep feature maps channels-last.", scientific=False)
    compile: bool = key(False, "Train through `torch.compile`.", scientific=False)
    cuda_graphs: bool = key(False, "Replay each step as one CUDA graph.", scientific=False)
    tf32: bool | None = key(
        None, "Use TF32 for fp32 products on CUDA. `auto` is torch's choice: in convolutions only."
    )
    deterministic: bool = key(False, "Use deterministic algorithms only.", scientific=False)
    weights: str = settled_key(
        "", "Start from the weights of this run folder or file.", path="file"
    )
    partial_weights: bool = key(False, "Skip those of them that do not fit, such as the head.")
    stop_after_epochs: int = key(
        0, "Pause each run after so many more epochs. 0 is never.", scientific=False
    )
    stop_after_minutes: float = key(0.0, "Pause after so long. 0 is never.", scientific=False)
    eval_period: int = key(1, "Epochs between evaluations.", low=1, scientific=False)
    checkpoint_period: int = key(10, "Epochs between checkpoints.", low=1, scientific=False)
    checkpoint_minutes: float = key(15.0, "The longest time between them.", scientific=False)
    auto_resume: bool = key(
        True, "Continue an unfinished run; if false, refuse to touch it.", scientific=False
    )


@dataclass(frozen=True)
class TestConfig:
    batch_size: int = data_key(200, "Examples in an evaluation step.", low=1, scientific=False)
    weights: str = key(
        "", "For `relgraph eval`: `last`, `best` or a file.", path="file", scientific=False
    )
    split: str = data_key(
        "val", "Which to evaluate on, where data has both.", choices=HELD_OUT_NAMES.keys()
    )


@dataclass(frozen=True)
class OptimConfig:
    optimizer: str = key("sgd", "The optimiser.", choices=OPTIMIZERS.keys())
    max_epoch: int = key(200, "Epochs of training.", low=1, high=10**6)
    base_lr: float = key(0.1, "The learning rate before the policy scales it.")
    lr_policy: str = key("cos", "How the rate falls.", choices=("cos", "steps", "exp"))
    lr_per_step: bool = key(False, "Set the rate at every step, not once an epoch.")
    steps: tuple[int, ...] = key((), "`steps`: the epochs at which it falls, as in `[0, 30, 60]`.")
    lr_mult: float = key(0.1, "`steps`: the factor at each of them.")
    gamma: float = key(0.1, "`exp`: the factor at each epoch.", high=1)
    warmup_epochs: int = key(0, "Epochs of linear warm-up.")
    warmup_factor: float = key(0.1, "The share of the rate at which warm-up starts.", high=1)
    momentum: float = key(0.9, "SGD's momentum.", high=1)
    dampening: float = key(0.0, "SGD's dampening.", high=1)
    nesterov: bool = key(True, "Use Nesterov momentum.")
    weight_decay: float = key(5e-4, "Weight decay, on every parameter.")
    beta1: float = key(0.9, "AdamW's first decay.", high=0.999999)
    beta2: float = key(0.999, "AdamW's second decay.", high=0.999999)
    clip_grad_norm: float = key(0.0, "Scale gradients down to this norm. 0 is off.")
    ema_decay: float = key(0.0, "Also keep and score averaged weights. 0 is off.", high=0.999999)
    max_steps: int = key(0, "The [length in steps](problems.md#training-by-steps). 0: by epochs.")
    eval_steps: int = key(0, "With that, the steps between evaluations. 0 is a tenth of all.")
    warmup_steps: int = key(0, "Steps of linear warm-up.")
    final_factor: float = key(
        0.0, "The share of the rate below which the policy never falls.", high=1
    )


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
class DistillConfig:
    teacher: str = settled_key("", "Learn from this finished run too.", path="file")
    temperature: float = key(4.0, "Softens both models' predictions.", low=0.01, high=1000)
    weight: float = key(0.9, "The teacher's share of the loss; the labels have the rest.", high=1)


@dataclass(frozen=True)
class SearchConfig:
    """For `relgraph search`."""

    portion: float = key(
        0.5,
        "The share of images for the weights; the gates get the rest.",
        low=0.01,
        high=0.99,
        scientific=False,
    )
    lr: float = key(0.03, "Adam's rate for the gates.", low=1e-6, high=10, scientific=False)
    warmup: float = key(
        0.1, "The share of the steps before gates learn.", high=0.9, scientific=False
    )


@dataclass(frozen=True)
class RobustnessConfig:
    """For `relgraph robustness`."""

    name: str = key(
        "corrupted",
        "Letters and digits that name the study, and begin its columns.",
        scientific=False,
    )
    root: str = key(
        "",
        "CIFAR-10-C or ImageNet-C. Empty: the built-in corruptions.",
        path="folder",
        scientific=False,
    )
    corruptions: tuple[str, ...] = key((), "Their names. Empty is all.", scientific=False)
    severities: tuple[int, ...] = key(
        (1, 2, 3, 4, 5), "From 1 to 5.", low=1, high=5, scientific=False
    )
    adapt: tuple[str, ...] = key(
        ("none",),
        "Each way of adapting to score.",
        choices=("none", "bn", "entropy"),
        scientific=False,
    )
    batch_size: int = key(128, "Images in a step of adaptation.", low=2, scientific=False)
    lr: float = key(0.001, "`entropy`: Adam's rate.", scientific=False)
    epochs: int = key(1, "`entropy`: passes over the images.", low=1, high=1000, scientific=False)
    seed: int = key(
        0, "Seed of the noise, and of the order of images.", high=MAX_SEED, scientific=False
    )


@dataclass(frozen=True)
class CudnnConfig:
    benchmark: bool = key(False, "Let cuDNN time its algorithms and pick.", scientific=False)


@dataclass(frozen=True)
class TimingConfig:
    num_iter: int = key(30, "Steps that `relgraph time` measures.", low=1, scientific=False)
    warmup_iter: int = key(3, "Steps that it runs before those.", scientific=False)


@dataclass(frozen=True)
class Config:
    """An immutable, checked config. Make one with `load_config`."""

    task: str = key(
        "", "Names the study and its folder. Empty is `<data>-<family>`.", scientific=False
    )
    label: str = key("", "Names the run in TensorBoard. A sweep sets it.", scientific=False)
    out_dir: str = key("runs", "Folder for the runs.", path="folder", scientific=False)
    device: str = data_key(
        "auto", "`cpu`, `cuda`, `cuda:1` or `mps`. `auto` tries CUDA, then MPS.", scientific=False
    )
    num_gpus: int = key(
        1, "GPUs, or CPU processes, that train one run.", high=4096, scientific=False
    )
    tensorboard: bool = key(True, "Write TensorBoard events.", scientific=False)
    online_flops: bool = key(False, "Check the fitted cost with fvcore.", scientific=False)
    log_period: int = key(10, "Steps between looks at the loss.", low=1, scientific=False)
    log_dest: str = key(
        "stdout",
        "`file` writes progress to the run's log only.",
        choices=("stdout", "file"),
        scientific=False,
    )

    model: ModelConfig = ModelConfig()
    efficient_net: EfficientNetConfig = EfficientNetConfig()
    rgraph: GraphConfig = GraphConfig()
    match: MatchConfig = MatchConfig()
    measure: MeasureConfig = MeasureConfig()
    data: DataConfig = DataConfig()
    data_loader: LoaderConfig = LoaderConfig()
    train: TrainConfig = TrainConfig()
    test: TestConfig = TestConfig()
    optim: OptimConfig = OptimConfig()
    bn: NormConfig = NormConfig()
    cudnn: CudnnConfig = CudnnConfig()
    prec_time: TimingConfig = TimingConfig()
    fitted: FittedConfig = FittedConfig()
    distill: DistillConfig = DistillConfig()
    search: SearchConfig = SearchConfig()
    robustness: RobustnessConfig = RobustnessConfig()


@dataclass(frozen=True)
class SweepAxes:
    configs: tuple[str, ...] = key(
        (),
        "The configs to sweep, each under this file's other keys. Empty: this file.",
        path="file",
    )
    graphs: str = key("", "A catalogue. Empty: each config's own graph.", path="file")
    structures: tuple[str, ...] = key((), "Structures to add. Empty: each config's own, if any.")
    budgets: tuple[int, ...] = key(
        (),
        "Budgets in MATCH.METRIC. Empty: each config's own.",
        low=1,
        high=MAX_BUDGET,
        magnitudes=True,
    )
    seeds: tuple[int, ...] = key((), "Training seeds. Empty: each config's range.", high=MAX_SEED)
    controls: tuple[str, ...] = key((), "Controls to add for each graph.", choices=CONTROLS)
    halving_epochs: tuple[int, ...] = key(
        (), "Epochs after which to prune graphs or trials.", low=1
    )
    halving_keep: float = key(0.5, "The share that goes on each time.", low=1e-6, high=1)
    measure: bool = key(True, "End a local sweep by [measuring](costs.md) latency and memory.")


@dataclass(frozen=True)
class TuneConfig:
    trials: int = key(0, "Recipes to try for each model; see [Tuning](tuning.md).", high=4096)
    holdout: float = key(
        0.1, "The share of the training data to validate on, if it has none.", low=1e-6, high=0.9
    )
    repeats: int = key(1, "Repeats of the whole procedure.", low=1, high=100)
    scope: str = key(
        "model",
        "Tune each model, only each task's baseline, or each model at its smallest budget.",
        choices=("model", "baseline", "smallest"),
    )


@dataclass(frozen=True)
class LaunchConfig:
    executor: str = key("local", "Where runs train.", choices=("local", "slurm"))
    workers: int = key(
        0, "The most workers, or Slurm tasks, at once. 0: all cores or GPUs; 256 tasks."
    )
    threads: int = key(0, "Cores for each rank. 0: one, or with a GPU up to 8.", high=4096)
    runs_per_gpu: int = key(1, "Local: workers that share a GPU.", low=1, high=256)
    streams: int = key(1, "Local: runs that a worker trains at once.", low=1, high=16)
    partition: str = key("", "Slurm: the partition.")
    time_limit: int = key(240, "Slurm: minutes after which a task is requeued.", low=3)
    mem_per_gpu: int = key(0, "Slurm: gigabytes for each rank. 0 is the cluster's default.")
    gpus_per_node: int = key(8, "Slurm: ranks on a node; a larger NUM_GPUS spans nodes.", low=1)
    runs_per_task: int = key(0, "Slurm: runs packed into a task. 0 aims at 15 minutes.")
    max_retry: int = key(100, "Slurm: the most time-outs after which a task is requeued.")
    sbatch: tuple[str, ...] = key((), "Slurm: further options, as in `[account=lab, qos=low]`.")


@dataclass(frozen=True)
class SweepConfig:
    sweep: SweepAxes = SweepAxes()
    tune: TuneConfig = TuneConfig()
    launch: LaunchConfig = LaunchConfig()


C = TypeVar("C", Config, SweepConfig)


def _declared_keys(section: Any, prefix: str = "") -> Iterator[Key]:
    for field in dataclasses.fields(section):
        name = prefix + field.name.upper()
        if dataclasses.is_dataclass(field.default):
            yield from _declared_keys(field.default, f"{name}.")
        else:
            yield Key(name, field.type, field.default, field.metadata["rules"])


KEYS = {key.name: key for key in _declared_keys(Config)}
SWEEP_KEYS = {key.name: key for key in _declared_keys(SweepConfig)}
_all_values = attrgetter(*map(str.lower, KEYS))


def flatten(config: Config) -> dict[str, Any]:
    """Every value, by its dotted key."""
    return dict(zip(KEYS, _all_values(config), strict=True))


def data_settings(config: Config) -> tuple[Any, ...]:
    """Equal for two configs that have the same batches."""
    return tuple(value for name, value in flatten(config).items() if KEYS[name].rules.data)


def updated(config: C, values: Mapping[str, Any]) -> C:
    """A copy with some values, which must be valid already, replaced."""
    sections: dict[str, dict[str, Any]] = {"": {}}
    for name, value in values.items():
        section, _, field = name.lower().rpartition(".")
        sections.setdefault(section, {})[field] = value
    own = sections.pop("")
    changed = {
        name: dataclasses.replace(getattr(config, name), **v) for name, v in sections.items()
    }
    return dataclasses.replace(config, **own, **changed)


def dump(config: Config) -> str:
    """YAML that loads to an equal config."""
    return yaml.dump(_as_tree(flatten(config)), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        """An anchor would tie two keys together for whoever edits the file."""
        return True

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, tuple):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        return super().represent_data(dict(data) if isinstance(data, CfgNode) else data)


def _as_tree(values: Mapping[str, Any]) -> CfgNode:
    # Values are assigned, not merged: yacs's merge would evaluate text such as "2024" as Python.
    tree = CfgNode()
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        setattr(tree.setdefault(section, CfgNode()) if section else tree, field, value)
    return tree


EVALUATIONS = 10


def epochs_of(optim: OptimConfig) -> int:
    return Length(optim, 1).epochs


class Length(NamedTuple):
    """Under `OPTIM.MAX_STEPS`, the loop's epoch is the stretch between two evaluations."""

    optim: OptimConfig
    batches: int
    """In one pass over the data."""

    @property
    def steps(self) -> int:
        return self.optim.max_steps or self.optim.max_epoch * self.batches

    @property
    def period(self) -> int:
        """The steps of an epoch. The last may have fewer."""
        if not self.optim.max_steps:
            return self.batches
        return self.optim.eval_steps or -(-self.steps // EVALUATIONS)

    @property
    def epochs(self) -> int:
        return -(-self.steps // self.period) if self.optim.max_steps else self.optim.max_epoch

    def after(self, epochs: int) -> int:
        """The steps that so many take."""
        return min(self.steps, epochs * self.period)
