"""Writes a function as `.pt2` or `.onnx`, and tries the file before it takes its place."""

import contextlib
import importlib.util
import io
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alf_like.core import summary
from alf_like.core._streams import derive_seed, isolated_streams
from alf_like.core.errors import ConfigError, _missing_extra
from alf_like.data.samples import DataFormat
from alf_like.workflow._export.function import Function
from alf_like.workflow._export.model import model_function
from alf_like.workflow._export.policy import acting_of, policy_function
from alf_like.workflow._loading import loaded_run
from alf_like.workflow._output import appearing_whole, output_path
from alf_like.workflow._text_table import aligned

_DESCRIPTION = "alf_like.json"
_FORMAT_VERSION = 1
_TOLERANCE = 1e-3  # It is to catch a wrong graph, and rounding can reach this in a large one.


def export_run(
    root_dir: str | os.PathLike[str],
    output: str | os.PathLike[str],
    checkpoint: str | int | None = None,
    agent_group: str | None = None,
) -> str:
    """As the `export` command: writes a `.pt2` or `.onnx` file, and describes its inputs."""
    return export(os.fspath(root_dir), checkpoint, os.fspath(output), agent_group)


def export(
    root_dir: str, checkpoint: str | int | None, output: str, group: str | None = None
) -> str:
    """Returns what to tell the user."""
    path = output_path(output, [".pt2", ".onnx"])
    is_onnx = path.suffix.lower() == ".onnx"
    if is_onnx and not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise _missing_extra("ONNX", "onnx", otherwise="a .pt2 file does not")
    with (
        loaded_run(root_dir, checkpoint, supervised=None) as loaded,
        appearing_whole(path) as partial,
        isolated_streams(seed=0),
        summary._recording_to(None),
        torch.no_grad(),
    ):
        agent: Any = loaded.agent.requires_grad_(False)
        is_model, acting = isinstance(agent.interface, DataFormat), acting_of(agent, group)
        function = (
            model_function(agent.algorithm, agent.interface)
            if is_model
            else policy_function(acting)
        )
        seed = derive_seed(loaded.record.seed, "evaluation", loaded.iteration)
        with _quietly(type(acting.algorithm).__name__):
            program, is_batched = _program(function, seed)
            description: Any = _description(function, is_batched) | {"iteration": loaded.iteration}
            save = _save_onnx if is_onnx else _save_pt2
            run = save(program, function, json.dumps(description), partial)
            for size in (1, 3) if is_batched else (1,):
                _compare(function, run, size, seed)
    rows = [
        [kind[:-1], name, each["dtype"], f"[{', '.join(map(str, each['shape']))}]"]
        for kind in ("inputs", "outputs")
        for name, each in description[kind].items()
    ]
    lines = [f"Wrote {path}, from iteration {loaded.iteration:,}.", aligned(rows)]
    if "state" in description:
        lines.append("Start each episode with a state of zeros, and then pass next_state back in.")
    if function.free_axes > 1:
        lines.append("The tokenizer is not in the file. Use that of the run's encoder.")
    return "\n".join(lines)


@contextlib.contextmanager
def _quietly(name: str) -> Iterator[None]:
    """Torch's exporters say much that is no concern of the user's."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except (ConfigError, OSError):
        raise
    except Exception as error:
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{name} cannot be exported: {type(error).__name__}: {cause}") from None
    finally:
        logging.disable(logging.NOTSET)


def _program(function: Function, seed: int) -> tuple[Any, bool]:
    """Also whether it takes a batch of any size, which code that calls `len` on it rules out."""

    def exported(module: Any, is_batched: bool) -> Any:
        inputs = function.sample(2 if is_batched else 1)
        axes = dict.fromkeys(range(not is_batched, function.free_axes), torch.export.Dim.DYNAMIC)
        shapes: Any = torch.export.ShapesCollection()
        for tensor in inputs:
            shapes[tensor] = dict(axes)
        program = torch.export.export(module, inputs, dynamic_shapes=shapes)
        frozen = _with_fixed_draws(program, inputs, seed)
        return program if frozen is None else exported(frozen, is_batched)

    try:
        return exported(function.module, True), True
    except Exception:
        return exported(function.module, False), False


def _with_fixed_draws(program: Any, inputs: tuple[Tensor, ...], seed: int) -> Any:
    """A module that has, as constants, the noise that makes `load_model`'s ensemble."""
    module = program.module(check_guards=False)
    names = ("rand", "randn", "rand_like", "randn_like", "randint", "randperm", "normal")
    nodes = [n for n in module.graph.nodes if getattr(n.target, "_opname", "") in names]
    if not nodes:
        return None
    module.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    nodes = [node for node in nodes if node.users]
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    torch.manual_seed(seed)
    interpreter.run(*inputs, enable_io_processing=False)
    for number, node in enumerate(nodes):
        module.register_buffer(f"draw{number}", interpreter.env[node])
        with module.graph.inserting_before(node):
            node.replace_all_uses_with(module.graph.get_attr(f"draw{number}"))
        module.graph.erase_node(node)
    module.recompile()
    return module


def _description(function: Function, is_batched: bool) -> dict[str, Any]:
    def described(names: Any, tensors: Any, leading: list[Any]) -> dict[str, Any]:
        return {
            name: {
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "shape": [*leading, *tensor.shape[len(leading) :]],
            }
            for name, tensor in zip(names, tensors, strict=True)
        }

    inputs, axes = function.sample(2), ["batch" if is_batched else 1, "length"]
    return {
        "format_version": _FORMAT_VERSION,
        "inputs": described(function.input_names, inputs, axes[: function.free_axes]),
        "outputs": described(function.output_names, function.module(*inputs), axes[:1]),
        **function.about,
    }


def _save_pt2(program: Any, function: Function, description: str, path: Path) -> Callable[..., Any]:
    program.example_inputs = None
    torch.export.save(program, path, extra_files={_DESCRIPTION: description})
    return torch.export.load(path).module()


def _save_onnx(
    program: Any, function: Function, description: str, path: Path
) -> Callable[..., Any]:
    import onnxruntime

    names: Any = {"input_names": function.input_names, "output_names": function.output_names}
    # Its optimiser breaks some graphs, and a runtime has its own.
    converted: Any = torch.onnx.export(program, verbose=False, optimize=False, **names)
    converted.model.metadata_props[_DESCRIPTION] = description
    path.write_bytes(converted.model_proto.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(function.input_names, inputs)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


def _compare(function: Function, run: Callable[..., Any], size: int, seed: int) -> None:
    inputs = function.sample(size)
    torch.manual_seed(seed)
    for name, ours, theirs in zip(function.output_names, function.module(*inputs), run(*inputs)):
        is_alike = ours.shape == theirs.shape and torch.allclose(
            ours.double(), theirs.double(), _TOLERANCE, _TOLERANCE, equal_nan=True
        )
        if not is_alike:
            raise ConfigError(
                f"the exported graph gives another '{name}' than the algorithm does, so it was not "
                "written. Look for Python state, or for code that depends on the batch's size."
            )
