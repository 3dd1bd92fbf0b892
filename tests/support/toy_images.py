"""Small labelled images whose segments are plain to see, and Graph SAC set up for them."""

import functools
import operator
from pathlib import Path

import numpy as np
from PIL import Image

import alf_like
from alf_like.data.sources.tiles import image_tiles


def box(seed, height=16, width=16):
    """A bright rectangle on a dark ground, as uint8, and its labels."""
    random, labels = np.random.default_rng(seed), np.zeros((height, width), np.uint8)
    top, left = (4 * random.integers(0, side // 4 - 1) for side in labels.shape)
    labels[top : top + 8, left : left + 8] = 1
    return (40 + 160 * labels + random.integers(0, 9, labels.shape)).astype(np.uint8), labels


@alf_like.configurable
def boxes():
    """Of two sizes, so that the graphs differ."""
    pairs = {str(seed): box(seed, 12 + 4 * (seed % 2)) for seed in range(10)}
    pairs = {name: (image[None], labels) for name, (image, labels) in pairs.items()}
    areas = {name: labels.size for name, (_, labels) in pairs.items()}
    return image_tiles(areas, functools.partial(operator.getitem, pairs), 1)


def write_folder(root, count=4):
    for part, index in (("images", 0), ("labels", 1)):
        Path(root, part).mkdir(parents=True)
        for seed in range(count):
            Image.fromarray(box(seed, 16, 16 + 4 * seed)[index]).save(f"{root}/{part}/{seed}.png")


SMALL = """
    image_tiles.size = 16
    image_tiles.num_tiles = 10
    Superpixels.size = 4
    split_data.test_share = 0
    UNet.channels = (4, 4)
    UNet.embedding_size = 3
    EdgeNetwork.hidden_size = 16
    EdgeNetwork.num_layers = 1
    FeatureExtractor.max_objects = 4
"""
GRAPH_SAC = f"""import toy_images
    {SMALL}
    TrainerConfig.algorithm_ctor = @GraphSacAlgorithm
    create_environment.env_name = 'alf_like/Segmentation-v0'
    SegmentationEnv.data_ctor = @boxes
    SegmentationEnv.num_rounds = 2
    TrainerConfig.initial_collect_steps = 20
    TrainerConfig.replay_buffer_length = 100
    Adam.lr = 1e-2
"""
ALL_LOSSES = """
    TrainerConfig.data_ctor = @boxes
    FeatureExtractor.dice_weight = 1
    FeatureExtractor.side_weight = 1
    FeatureExtractor.l2_weight = 1e-3
"""
WARM_START = f"""{ALL_LOSSES}
    TrainerConfig.phases = [@warm/Phase()]
    warm/Phase.algorithm = 'extractor'
    warm/Phase.num_epochs = 2
    warm/Phase.mini_batch_size = 3
"""
EXTRACTOR = f"""import toy_images
    {SMALL}{ALL_LOSSES}
    TrainerConfig.algorithm_ctor = @FeatureExtractor
"""
