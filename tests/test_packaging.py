import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]


def run(*arguments, **options):
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(folder, pattern):
    return {path.relative_to(folder) for path in folder.rglob(pattern)}


def test_an_installed_wheel_trains_a_bundled_example_from_any_folder(tmp_path):
    source, site, elsewhere = (tmp_path / name for name in ("source", "site", "elsewhere"))
    for name in ("alf_like", "examples"):
        shutil.copytree(REPOSITORY / name, source / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    (wheel,) = (source / "dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)

    package = site / "alf_like"
    assert files_in(source / "alf_like", "*.py") <= files_in(package, "*.py")
    for pattern in ("*.gin", "*.py"):
        assert files_in(source / "examples", pattern) == files_in(package / "examples", pattern)
    assert (package / "py.typed").is_file()

    elsewhere.mkdir()
    (elsewhere / "origins.py").write_text(
        "import atexit, sys\n"
        "from alf_like._config.reader import examples_folder\n"
        "@atexit.register\n"
        "def write():\n"
        "    ours = [m for name, m in sys.modules.items() if name.startswith('alf_like')]\n"
        "    with open('origins.txt', 'w') as file:\n"
        "        print(examples_folder(), *(m.__file__ for m in ours), sep='\\n', file=file)\n"
    )
    bindings = ["import origins", "TrainerConfig.num_env_steps=256", "TrainerConfig.compile=False"]
    flags = ["--gin_file=ppo_cart_pole", *(f"--gin_param={binding}" for binding in bindings)]
    variables = os.environ | {"PYTHONPATH": str(site)}
    run(sys.executable, site / "bin/alf-like", "train", *flags, cwd=elsewhere, env=variables)

    status = json.loads((elsewhere / "runs/ppo_cart_pole/status.json").read_text())
    assert status["state"] == "finished" and status["env_steps"] >= 256
    origins = (elsewhere / "origins.txt").read_text().splitlines()
    assert len(origins) > 20 and all(Path(origin).is_relative_to(package) for origin in origins)
