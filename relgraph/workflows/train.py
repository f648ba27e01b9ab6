"""The main job: train a fitted model with each seed of its config."""

from functools import cached_property

from relgraph.config.schema import Config
from relgraph.data.loading import Data, load_data, read_dataset
from relgraph.engine.runtime import borrowed_torch, pick_device
from relgraph.errors import InputError
from relgraph.nn.audit import audit
from relgraph.runs.describe import describe_fit, describe_results
from relgraph.runs.fit import Fit
from relgraph.runs.fitter import fit as fit_config
from relgraph.runs.folder import RunFolder, check_writable
from relgraph.runs.identity import run_path
from relgraph.runs.records import Result
from relgraph.workflows.run import Run


def train(config_or_fit: Config | Fit) -> list[Result]:
    """Train each seed in a folder of its own, fitting first if given a config.

    A finished run is not repeated, and an unfinished one goes on from its checkpoint.
    """
    fit = config_or_fit if isinstance(config_or_fit, Fit) else fit_config(config_or_fit)
    job = _Job(fit)
    job.say(describe_fit(fit))
    if fit.given.online_flops:
        job.say(audit(fit))
    results = [job.result_of(seed) for seed in job.folders]
    job.say(f"\n{describe_results(results)}\nruns are in {results[0].folder.parent}")
    return results


class _Job:
    """What the seeds share. Making it checks all input, before anything is written."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.config = fit, fit.config
        if self.config.num_gpus > 1:
            raise InputError(
                f"NUM_GPUS is {self.config.num_gpus}, but a run trains on one device; set "
                "NUM_GPUS 1 (TRAIN.BATCH_SIZE stays the size of the whole batch)"
            )
        check_writable(self.config.out_dir)
        self.device = pick_device(self.config.device)
        self.dataset = read_dataset(self.config, fit.data)
        seeds = range(self.config.rgraph.seed_train_start, self.config.rgraph.seed_train_end)
        self.folders = {seed: RunFolder(run_path(fit, seed)) for seed in seeds}
        for seed, folder in self.folders.items():
            folder.check_belongs_to(fit, seed, self.dataset)

    @cached_property
    def data(self) -> Data:
        return load_data(self.config, self.fit.data, self.dataset, self.device)

    def result_of(self, seed: int) -> Result:
        folder = self.folders[seed]
        if result := folder.finished():
            self.say(f"\nseed {seed} has {result.status} already: {folder.path}")
            return result
        data = self.data
        with folder.locked(), borrowed_torch(self.device, self.config.cudnn.benchmark):
            return folder.finished() or Run(self.fit, seed, folder, self.dataset, data).train()

    def say(self, text: str) -> None:
        if self.config.log_dest == "stdout":
            print(text, flush=True)
