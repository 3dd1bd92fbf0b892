"""The task that Graph SAC solves: from labelled images to an environment, and on to label files.

Users import these modules by the paths in `core/_moved.py`. The learning is in
`algorithms/graph_sac.py` and `algorithms/feature_extractor.py`, where it can be copied.
"""

import importlib.util

from alf_like.core.errors import _missing_extra

if not all(map(importlib.util.find_spec, ("skimage", "bioimage_cpp", "imagecodecs"))):
    raise _missing_extra("segmentation", "segmentation")
