from pathlib import Path

import numpy as np
import pytest

from relgraph import InputError
from relgraph.config.variants import read_catalog

HEADER = "nodes,sparsity,p,graph_seed\n"
CLEAN = HEADER + "16,0.25,0.125,3\n8,0.5,1,12\n"
KEYS = ("RGRAPH.GROUP_NUM", "RGRAPH.SPARSITY", "RGRAPH.P", "RGRAPH.SEED_GRAPH")
ROWS = [dict(zip(KEYS, row, strict=True)) for row in [(16, 0.25, 0.125, 3), (8, 0.5, 1, 12)]]


def values(path):
    return [{key: row.overrides[key] for key in KEYS} for row in read_catalog(path)]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", "   "),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        CLEAN.replace("16,", "16.0,").replace("0.25", '"0,25"').replace("0.5", "50%"),
        "My graphs, March\n\n" + CLEAN.replace(HEADER, "Nodes, Sparsity, P, Graph Seed\n"),
        "# " + CLEAN + "# the end\n",
        ",clustering,graph_seed,p,sparsity,nodes\n0,0.4,3,0.125,0.25,16\n1,,12,1,0.5,8",
    ],
)
def test_a_catalogue_as_people_save_it_reads_like_a_clean_one(write, saved):
    assert values(write("graphs.csv", saved)) == ROWS


def test_graph2nns_table_is_rounded_to_six_decimals():
    np.save("graphs.npy", [[16, 0.2500004, 0.1249996, 3, 0.4, 2], [8, 0.5, 1, 12, 0.5, 1.5]])
    assert values(Path("graphs.npy")) == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no column nodes"),
        (HEADER, "no graphs"),
        ("nodes,sparsity,p\n16,0.25,0", "no column graph_seed"),
        ("p," + CLEAN, "two columns.* p"),
        (CLEAN + "\n16,many,0,1", "line 5: sparsity.*many"),
        (CLEAN + "16,0.25,,1", "line 4: p:"),
        (CLEAN + "16,0,25,0,1", "line 4.*5 cells"),
        (CLEAN + "16,1.5,0,1", "line 4: sparsity"),
        (CLEAN + '"1,024",0.5,0,1', "line 4: nodes.*1,024"),
    ],
)
def test_a_bad_row_is_named(write, content, cause):
    with pytest.raises(InputError, match=cause):
        read_catalog(write("graphs.csv", content))


def test_rows_may_name_generators_files_and_labels(write, cli):
    write("study/ring.txt", "".join(f"{node} {(node + 1) % 8}\n" for node in range(8)))
    rows = (
        "name,generator,file,nodes,sparsity,p,graph_seed\n=mine,,ring.txt\n,cycle,,8\n,ER,,8,.5,,3"
    )
    catalog = write("study/graphs.csv", rows)
    fits = cli("fit", "--cfg", "digits/mlp", "--graphs", catalog, "--json").json_lines()
    assert [fit["graph"] for fit in fits] == ["=mine", "cycle-8", "er-8-0.5-3"]
    assert fits[0]["flops"] == fits[1]["flops"] != fits[2]["flops"]


def test_nothing_of_a_catalogue_or_the_overrides_is_lost_in_silence(write, cli):
    catalog = write("g.csv", f"name,generater,{HEADER}#1,er,16,0.25,0,1\n,er,16,0.25,0,2")
    words = ("--graphs", catalog, "RGRAPH.MESSAGE_TYPE", "ba", "RGRAPH.SEED_GRAPH", 7)
    outcome = cli("fit", "--cfg", "digits/mlp", "--json", *words)
    assert [fit["graph"] for fit in outcome.json_lines()] == ["#1", "ba-16-0.25-2"]
    assert "generater" in outcome.err
    assert "RGRAPH.SEED_GRAPH" in outcome.err
