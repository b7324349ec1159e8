"""What one would write in JAX: vmap over members and scan over steps, in one jit."""

import os
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor
from torch._inductor.runtime.cache_dir_utils import cache_dir

from fednbo.training import Weights
from fednbo_jobs.profiler.alternatives import (
    Layout,
    compute_targets,
    get_compute_dtype,
    sample_batches,
)
from fednbo_jobs.profiler.jax_models import ForwardPass
from fednbo_jobs.profiler.workloads import (
    LEARNING_RATE,
    TEMPERATURE,
    WEIGHT_DECAY,
    Problem,
    Trainer,
)

Arrays = dict[str, Array]
KERNEL_AXES = 2, 3, 1, 0  # from torch's [outputs, inputs, height, width]


def build_jax_trainer(problem: Problem, layout: Layout, device: torch.device) -> Trainer:
    """Train one pack in JAX. Each new step count compiles again.

    Args:
        problem: On the CPU. A float64 problem needs `jax.enable_x64`.
        layout: The pack's size and form.
        device: Where JAX runs. A GPU computes in 16 bits, with float32 master weights.

    Raises:
        RuntimeError: This installation of JAX does not support `device`.
    """
    problem, target = problem.take_members(layout.pack_size), _get_device(device)
    master_dtype = _convert_dtype(problem.responses.dtype)
    dtype = _convert_dtype(get_compute_dtype(device) or problem.responses.dtype)
    tensors = problem.model.state_dict(keep_vars=True)

    def upload(tensor: Tensor, float_dtype: Any = dtype) -> Array:
        array: Array = jax.device_put(tensor.detach().numpy(), target)
        return array.astype(float_dtype) if tensor.is_floating_point() else array

    def compute_loss(
        weights: Arrays, inputs: Any, labels: Array, key: Array, frozen: Arrays, batch: Any
    ) -> Array:
        arrays = frozen | {name: weight.astype(dtype) for name, weight in weights.items()}
        by_id = {id(tensors[name]): array for name, array in arrays.items()}
        forward = partial(ForwardPass(by_id, key, device.type == "cpu"), problem.model)
        anchors, targets = batch
        if not problem.anchor_batch:
            anchor_logits, fit_logits = None, forward(inputs)
        elif layout.shares_anchors:
            anchor_logits, fit_logits = forward(anchors), forward(inputs)
        else:
            joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), anchors, inputs)
            anchor_logits, fit_logits = jnp.split(forward(joined), [len(targets)])
        one_hot = jax.nn.one_hot(labels, fit_logits.shape[1], dtype=master_dtype)
        loss = _compute_cross_entropy(fit_logits, one_hot, 1.0)
        if anchor_logits is None:
            return loss
        return loss + TEMPERATURE**2 * _compute_cross_entropy(anchor_logits, targets, TEMPERATURE)

    # The data are arguments, not constants, so that the program is small and its cache key stable.
    @jax.jit
    def train_pack(
        initial: Arrays, frozen: Arrays, public: Any, inputs: Any, labels: Array, batches: Array
    ) -> Arrays:
        compute_gradients = jax.vmap(jax.grad(compute_loss), (0, 0, 0, 0, None, None))

        def take_step(state: Any, step: tuple[Array, Array]) -> tuple[Any, None]:
            step_number, indices = step
            key = jax.random.fold_in(jax.random.key(0, impl="unsafe_rbg"), step_number)
            batch = jax.tree.map(lambda array: array[indices], public)
            keys = jax.random.split(key, len(labels))
            gradients = compute_gradients(state[0], inputs, labels, keys, frozen, batch)
            return _apply_adamw(state, gradients, step_number.astype(master_dtype)), None

        weights = {
            name: jnp.broadcast_to(a, (len(labels), *a.shape)) for name, a in initial.items()
        }
        zeros = jax.tree.map(jnp.zeros_like, weights)
        steps = jnp.arange(1, len(batches) + 1), batches
        trained: Arrays = jax.lax.scan(take_step, (weights, zeros, zeros), steps)[0][0]
        return trained

    permuted = {name: t.permute(KERNEL_AXES) if t.ndim == 4 else t for name, t in tensors.items()}
    learned_names = {name for name, tensor in tensors.items() if tensor.requires_grad}
    anchors = jax.tree.map(lambda tensor: upload(_move_channels_last(tensor, 1)), problem.anchors)
    arguments = (
        {name: upload(permuted[name], master_dtype) for name in learned_names},
        {name: upload(tensor) for name, tensor in permuted.items() if name not in learned_names},
        (anchors, upload(compute_targets(problem), master_dtype)),
        jax.tree.map(lambda tensor: upload(_move_channels_last(tensor, 2)), problem.inputs),
        upload(problem.labels),
    )

    def train(step_count: int) -> Iterator[Weights]:
        batches = upload(torch.stack(list(sample_batches(problem, step_count))))
        trained = jax.block_until_ready(train_pack(*arguments, batches))
        return (
            problem.model.state_dict() | {name: _download(a[index]) for name, a in trained.items()}
            for index in range(layout.pack_size)
        )

    return train


def _compute_cross_entropy(logits: Array, targets: Array, temperature: float) -> Array:
    # With a handful of classes, softmax is faster along an axis that is not the last.
    log_probabilities = jax.nn.log_softmax(logits.T.astype(targets.dtype) / temperature, 0)
    return -(targets.T * log_probabilities).sum() / len(targets)


def _apply_adamw(
    state: tuple[Arrays, Arrays, Arrays], gradients: Arrays, step_number: Array
) -> tuple[Arrays, Arrays, Arrays]:
    """Update the weights and their first and second moments."""
    weights, means, squares = state
    means = {name: 0.9 * means[name] + 0.1 * g for name, g in gradients.items()}
    squares = {name: 0.999 * squares[name] + 0.001 * g * g for name, g in gradients.items()}
    rate, scale = LEARNING_RATE / (1 - 0.9**step_number), jax.lax.rsqrt(1 - 0.999**step_number)
    weights = {
        name: weight * (1 - LEARNING_RATE * WEIGHT_DECAY)
        - rate * means[name] / (jnp.sqrt(squares[name]) * scale + 1e-8)
        for name, weight in weights.items()
    }
    return weights, means, squares


@cache
def _get_device(device: torch.device) -> Any:
    """Start JAX with one CPU thread, no preallocated GPU memory and a disk cache of programs."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if device.type == "cpu":
        os.environ["PJRT_NPROC"] = "1"  # the size of XLA's thread pools
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(Path(cache_dir(), "jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return jax.devices(device.type)[device.index or 0]


def _convert_dtype(dtype: torch.dtype) -> Any:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def _move_channels_last(inputs: Tensor, row_axis_count: int) -> Tensor:
    return inputs.movedim(-3, -1) if inputs.ndim == row_axis_count + 3 else inputs


def _download(weight: Array) -> Tensor:
    tensor = torch.from_numpy(np.array(weight))
    return tensor.permute(3, 2, 0, 1) if tensor.ndim == 4 else tensor
