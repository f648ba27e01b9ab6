"""Time and memory of `relgraph analyze`, beside pandas merely reading the same table.

python benchmarks/analysis.py TABLE
"""

import sys
import tempfile

from processes import measure

if __name__ == "__main__":
    (table,) = sys.argv[1:]
    plain = measure("timeit", "-n1", "-r1", f"import pandas; pandas.read_csv({table!r})")
    with tempfile.TemporaryDirectory() as out:
        ours = measure("relgraph", "analyze", table, "--out", out)
    for name, (seconds, megabytes) in (("pandas.read_csv", plain), ("relgraph analyze", ours)):
        ratios = f"{seconds / plain[0]:.1f} and {megabytes / plain[1]:.1f} times"
        print(f"{name}: {seconds:.1f} s, {megabytes:.0f} MB ({ratios})")
