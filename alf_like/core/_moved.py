"""Public modules whose files lie elsewhere. Importing either path gives the same module."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

REAL_PATHS = {
    "alf_like.data.sources.discs": "alf_like._segmentation.discs",
    "alf_like.data.sources.segmentation_folder": "alf_like._segmentation.folder",
    "alf_like.data.sources.tiles": "alf_like._segmentation.tiles",
    "alf_like.data.superpixels": "alf_like._segmentation.superpixels",
    "alf_like.environments.segmentation": "alf_like._segmentation.environment",
    "alf_like.workflow.segmenter": "alf_like._segmentation.segmenter",
}
PUBLIC_PATHS = {real: public for public, real in REAL_PATHS.items()}


class Importer:
    """The finder and the loader of those paths, for `sys.meta_path`."""

    def find_spec(self: Any, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in REAL_PATHS else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own empty module will do, since `exec_module` replaces it."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(REAL_PATHS[module.__name__])
