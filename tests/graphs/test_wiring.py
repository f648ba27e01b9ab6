import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from relgraph import Graph
from relgraph.graphs.graph import Wiring, channel_owners
from tests.helpers import graphs


def test_left_over_channels_go_by_the_papers_permutation():
    # RandomState(1).permutation(4) is [3, 2, 0, 1], so nodes 2 and 3 get the two extra channels.
    assert channel_owners(6, 4).tolist() == [0, 1, 2, 2, 3, 3]


def test_a_target_reads_from_its_source_and_itself():
    wiring = Wiring(Graph.from_edges(2, [(0, 1)], directed=True))
    assert wiring.mask(inputs=4, outputs=2).tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]


@given(graphs(), st.integers(1, 50), st.integers(1, 50))
def test_the_count_is_the_sum_of_the_mask(graph, inputs, outputs):
    wiring = Wiring(graph)
    assert wiring.count(inputs, outputs) == np.count_nonzero(wiring.mask(inputs, outputs))
