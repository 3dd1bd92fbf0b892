"""Maps the packages to folders. Everything else about the build is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["alf_like", "alf_like.*"]), "alf_like.examples"],
    package_dir={"alf_like": "alf_like", "alf_like.examples": "examples"},
    package_data={
        "alf_like": ["py.typed"],
        "alf_like.examples": ["*.gin", "baselines/*.json"],
        "alf_like._capture.cpu": ["*.cpp", "*.h"],
        "alf_like._capture.cpu.rules": ["*.h"],
        "alf_like._runtime.loops": ["*.cpp"],
    },
)
