"""Installs a wheel beside this Python's torch, and trains `ppo_cart_pole` with it, compiled.

Usage: `python beside_torch.py WHEEL [--oldest]`. With `--oldest`, every other package gets the
lowest version that pyproject.toml allows.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

EXTRAS = "test,digits,text,segmentation,report,optuna,onnx,video"


def lowest_versions():
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    project = tomllib.loads(text)["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    bounds = (re.match(r"([\w-]+)>=([\d.]+)", each) for group in groups for each in group)
    return dict(bound.groups() for bound in bounds if bound)


def python(*arguments, **options):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([sys.executable, *map(str, arguments)], check=True, env=variables, **options)


def installed_torch():
    torch = metadata.distribution("torch")
    return torch.version, torch.locate_file("torch/version.py").stat().st_ino


def main(wheel, *flags):
    before = installed_torch()
    # With this pin, pip fails where it would replace torch, and does not download gigabytes.
    pins = (lowest_versions() if "--oldest" in flags else {}) | {"torch": before[0]}
    with tempfile.TemporaryDirectory() as folder:
        constraints = Path(folder, "constraints.txt")
        constraints.write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
        install = ["-m", "pip", "install", "--quiet", "--no-compile", "--constraint", constraints]
        python(*install, "--force-reinstall", "--no-deps", wheel)
        python(*install, f"{wheel}[{EXTRAS}]")
        assert installed_torch() == before, "torch has been replaced"
        python("-m", "alf_like.bin.train", "--gin_file=ppo_cart_pole", "--root_dir=run", cwd=folder)
        status = json.loads(Path(folder, "run/status.json").read_text())
    assert status["state"] == "finished" and status["compiled"], status
    print(f"ppo_cart_pole trains compiled on torch {before[0]} and Python {sys.version.split()[0]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
