"""This script prints `docs/config.md`; run `make docs` after changing a key."""

from itertools import groupby

from relgraph.config.keys import Key
from relgraph.config.schema import KEYS, SWEEP_KEYS

_INTRODUCTION = """\
# Config reference

<!-- Made by `make docs` from relgraph/config/schema.py. -->

A config is a YAML file of the keys below. `_BASE_` names a file, relative to this one, or a shipped
config to start from. Overrides on the command line come last:

```yaml
_BASE_: digits/mlp
OPTIM:
  BASE_LR: 5e-2
RGRAPH:
  DIM_LIST: [256]
```

```sh
relgraph train --cfg my.yaml OPTIM.MAX_EPOCH 5 RGRAPH.P=0.5
```

A key's type decides what its text means, so `1e-4`, `1` for a float, `yes`, `[64, 128]` and
`CIFAR-10` all work, and letter case does not matter. A key set twice in one file to different
values is refused. Folders are relative to the working directory; a file is looked for beside the
config first. A config may have up to 1 MB.

In Python, `OPTIM.BASE_LR` is `config.optim.base_lr`. Keys marked † are no part of
[a run's identity](training.md#run-folders), with one exception: `NUM_GPUS` changes batch norm, so
it is part of the identity of any model but `gpt` and `transformer`. `SEARCH` and `ROBUSTNESS`
decide the results of `relgraph search` and `relgraph robustness`, and `MEASURE` those of
[measured costs](costs.md). graph2nn's other keys are [listed separately](graph2nn.md).
"""


def reference() -> str:
    pages = [_INTRODUCTION]
    for section, keys in groupby(
        (KEYS | SWEEP_KEYS).values(), lambda key: key.name.rpartition(".")[0]
    ):
        table = ["| Key | Default | Meaning |", "|---|---|---|", *map(_row, keys)]
        pages.append(f"## {section or 'Top level'}\n\n" + "\n".join(table) + "\n")
    return "\n".join(pages)


def _row(key: Key) -> str:
    default = list(key.default) if isinstance(key.default, tuple) else key.default
    shown = {"None": "auto", "True": "true", "False": "false", "": '""'}.get(str(default), default)
    meaning = key.rules.doc
    if key.rules.choices:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in key.rules.choices)}."
    mark = "" if key.rules.scientific and not key.name.startswith(("SWEEP", "LAUNCH")) else " †"
    return f"| `{key.name.rpartition('.')[2]}`{mark} | `{shown}` | {meaning} |"


if __name__ == "__main__":
    print(reference(), end="")
