"""Tells the splits and the classes of an image folder from the paths in it."""

import logging
from collections.abc import Iterable
from pathlib import Path

from alf_like.core.errors import ConfigError, _suggest

_log = logging.getLogger(__name__)

ROOT = "image_folder.root"
_SPLIT_OF = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["unlabeled", "unlabelled"], "unlabeled"),
}

_Folders = dict[str, list[str]]


def layout(root: Path, names: list[str]) -> tuple[dict[str, _Folders], list[str]]:
    """The labelled `names` by split and class, and the unlabelled ones."""
    folders = _by_folder(root, names, depth=0)
    unlabeled = [
        name
        for folder in list(folders)
        if _split(folder) == "unlabeled"
        for name in folders.pop(folder)
    ]
    splits = _splits(root, folders) if _has_splits(folders) else {"train": folders}
    classes = splits["train"]
    if len(classes) < 2:
        raise ConfigError(
            f"{root}: the folders of training images are {list(classes)}. {ROOT} needs a folder "
            "for each of two or more classes, in itself or in train/.",
            ROOT,
        )
    for split, own in splits.items():
        if unknown := [name for name in own if name not in classes]:
            raise ConfigError(
                f"{root / own[unknown[0]][0]}: the {split} class '{unknown[0]}' has no training "
                f"images. Add some, or rename or remove its folder.{_suggest(unknown[0], classes)}",
                ROOT,
            )
    return splits, unlabeled


def _split(folder: str) -> str | None:
    return _SPLIT_OF.get(folder.lower())


def _has_splits(folders: _Folders) -> bool:
    """Beside `car/`, a `train/` that holds images of its own is a class."""
    train = [name for folder in folders if _split(folder) == "train" for name in folders[folder]]
    is_nested = all(name.count("/") > 1 for name in train)
    return bool(train) and (is_nested or all(map(_split, folders)))


def _splits(root: Path, folders: _Folders) -> dict[str, _Folders]:
    splits: dict[str, _Folders] = {}
    for folder, names in folders.items():
        split = _split(folder)
        if split is None or split in splits:
            raise ConfigError(
                f"{root / folder}: beside train/ there can be one validation/, one test/ and "
                f"unlabeled/. Rename this folder, or move it out of {ROOT}.",
                ROOT,
            )
        splits[split] = _by_folder(root, names, depth=1)
    return splits


def _by_folder(root: Path, names: Iterable[str], depth: int) -> _Folders:
    """Groups `names`, which share their first `depth` folders, by the next one."""
    folders: _Folders = {}
    loose: list[str] = []
    for name in names:
        folder, slash, _ = name.split("/", depth)[-1].partition("/")
        (folders.setdefault(folder, []) if slash else loose).append(name)
    if loose and not folders:
        raise ConfigError(
            f"{(root / loose[0]).parent}: its images are in no class's folder. Under {ROOT}, "
            "make a folder for each class. Images without a class belong in unlabeled/.",
            ROOT,
        )
    if loose:
        _log.warning("Ignoring %d images in no class, such as %s.", len(loose), root / loose[0])
    return folders
