import numpy as np
import pytest

from examples import hierarchies
from examples.embed_hierarchy import MAMMALS
from examples.hierarchy_batches import PADDING, Batcher, neighbourhoods


def test_a_batch_holds_each_nodes_ancestors_and_no_relative_as_a_negative():
    names, _, pairs = hierarchies.read(MAMMALS)
    rng = np.random.default_rng(0)
    batcher = Batcher(pairs, len(names), 20, rng)
    for nodes in np.array_split(rng.permutation(len(names)), 30):
        rows, is_negative, places, is_pair = batcher.batch(nodes)
        first, candidates = np.split(rows, [len(nodes)])
        assert first.tolist() == nodes.tolist() and len(candidates) % PADDING == 0
        assert set(candidates) > {*nodes, *pairs[np.isin(pairs[:, 0], nodes), 1]}
        for i, node in enumerate(nodes):
            ancestors = pairs[pairs[:, 0] == node, 1].tolist()
            assert candidates[places[i, is_pair[i]]].tolist() == ancestors
            assert candidates[is_negative[i]].tolist() == sorted({*candidates} - {node, *ancestors})


@pytest.mark.parametrize("count", [1, 7, 100])
def test_neighbourhoods_deal_out_every_node_evenly(count):
    rng = np.random.default_rng(0)
    groups = neighbourhoods(rng.normal(size=(100, 3)), count, rng)
    assert sorted(np.concatenate(groups)) == list(range(100))
    assert len(groups) == count and np.ptp([len(group) for group in groups]) <= 1


def test_neighbourhoods_go_by_direction_and_not_by_radius():
    rng = np.random.default_rng(0)
    ray = np.arange(80) % 8
    points = rng.normal(size=(8, 3))[ray] * rng.uniform(0.01, 1, (80, 1))
    assert [len(set(ray[group])) for group in neighbourhoods(points, 8, rng)] == [1] * 8
