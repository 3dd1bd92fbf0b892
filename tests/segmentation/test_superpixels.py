import numpy as np
import pytest
from skimage import graph as peer
from skimage import measure, metrics

from alf_like.data.intensity import IntensityScale
from alf_like.data.sources.discs import disc_image
from alf_like.data.superpixels import Superpixels, segmentation_errors


def discs_with_graph(seed):
    image, labels = disc_image(seed)
    return Superpixels()(IntensityScale()(image)[None]), labels


def test_discs_follow_their_seed_and_touch():
    (image, labels), (again, _), (other, _) = map(disc_image, (1, 1, 2))
    assert np.array_equal(image, again) and not np.array_equal(image, other)
    assert labels.max() > 5 and measure.label(labels > 0).max() == 1


def test_edges_are_those_of_scikit_images_adjacency_graph():
    graph, _ = discs_with_graph(0)
    expected = peer.RAG(graph.superpixels, connectivity=1).edges
    assert sorted(map(sorted, graph.edges.tolist())) == sorted(map(sorted, expected))


@pytest.mark.parametrize("seed", range(5))
def test_true_weights_give_each_superpixel_the_label_of_most_of_its_pixels(seed):
    graph, labels = discs_with_graph(seed)
    nodes = range(graph.num_nodes)
    counts = np.array([np.bincount(labels[graph.superpixels == n], minlength=99) for n in nodes])
    chosen = graph.node_labels(labels)
    assert np.array_equal(counts[nodes, chosen], counts.max(1))
    best = measure.label(chosen[graph.superpixels] + 1, connectivity=1)
    found = graph.segments(graph.true_weights(labels))
    assert len(set(zip(best.flat, found.flat))) == best.max() == found.max() + 1
    assert found[0, 0] == 0 and (np.diff(np.bincount(found.flat)) <= 0).all()


def test_errors_are_scikit_images_with_the_background_included():
    truth, other = disc_image(0)[1], disc_image(1)[1]
    assert segmentation_errors(truth, other) == pytest.approx(
        {
            "rand_error": metrics.adapted_rand_error(truth, other, ignore_labels=())[0],
            "variation_of_information": sum(metrics.variation_of_information(truth, other)),
        }
    )


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (3, 2), (30, 30)])
def test_a_blank_image_of_any_shape_is_one_segment(shape):
    graph = Superpixels()(IntensityScale()(np.full((1, *shape), 7)))
    assert not graph.segments(np.zeros(len(graph.edges))).any()


def test_one_small_object_sets_the_scale_of_a_large_image_and_hot_pixels_do_not():
    image = np.random.default_rng(0).normal(100, 5, (700, 700))
    image[:10, :10], image[99, :9] = 200, 60_000
    scaled = IntensityScale()(image)
    assert scaled[0, 0] == 1 and scaled[100:].std() < 0.05
    assert IntensityScale((100, 500))(image)[0, 0] == 0.25
