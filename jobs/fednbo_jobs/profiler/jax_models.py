"""The default workloads' models in JAX, translated from the structure of their torch modules.

Feature maps are `[rows, height, width, channels]`, and convolution kernels are
`[height, width, inputs, outputs]`. Every other tensor has its torch layout.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from torch import nn

from fednbo.models.pretrained import LateBlocks
from fednbo_jobs.profiler import models

ACTIVATIONS: dict[type[nn.Module], Callable[[Array], Array]] = {
    nn.Identity: lambda inputs: inputs,
    nn.ReLU: jax.nn.relu,
    nn.SiLU: jax.nn.silu,
    nn.Sigmoid: jax.nn.sigmoid,
    nn.Hardswish: jax.nn.hard_swish,
    nn.Hardsigmoid: jax.nn.hard_sigmoid,
}


@dataclass
class ForwardPass:
    """One member's forward pass. Call it with a torch module and that module's input.

    Attributes:
        arrays: The member's value of each torch parameter and buffer, by the tensor's `id`.
        key: The random key for dropout.
        on_cpu: Selects the forms of the layers that are faster on a CPU.
    """

    arrays: Mapping[int, Array]
    key: Array
    on_cpu: bool
    dropout_count: int = 0

    def __call__(self, module: Any, inputs: Any) -> Array:
        """Apply `module` to `inputs`.

        Raises:
            NotImplementedError: `module` has a type without a translation.
        """
        if type(module) in ACTIVATIONS:
            return ACTIVATIONS[type(module)](inputs)
        match module:
            case nn.Sequential() if self.on_cpu and isinstance(module[0], nn.Linear):
                return self._apply_mlp_to_columns(module, inputs.T).T
            case nn.Sequential():
                return self._apply_in_order(list(module), inputs)
            case nn.Linear() if self.on_cpu and inputs.ndim == 2:
                return self._apply_mlp_to_columns([module], inputs.T).T
            case nn.Linear():
                return self._apply_affine(inputs, module.weight, module.bias)
            case nn.Dropout():
                return self._apply_dropout(inputs, module.p)
            case nn.Flatten():
                return jnp.moveaxis(inputs, -1, 1).reshape(len(inputs), -1)
            case nn.Conv2d():
                return self._apply_convolution(module, inputs)
            case nn.MaxPool2d(kernel_size=int(size)):
                row_count, height, width, _ = inputs.shape
                shape = row_count, height // size, size, width // size, size, -1
                return jnp.max(inputs.reshape(shape), (2, 4))
            case nn.LayerNorm():
                variance = inputs.var(-1, keepdims=True)
                normalised = jax.nn.standardize(inputs, variance=variance, epsilon=module.eps)
                return normalised * self._get_array(module.weight) + self._get_array(module.bias)
            case nn.TransformerEncoderLayer():
                return self._apply_encoder_layer(module, inputs)
            case models.TwoTowers():
                towers = [self(module.left, inputs[:, :32]), self(module.right, inputs[:, 32:])]
                return self(module.head, jax.nn.relu(jnp.concatenate(towers, 1)))
            case models.MeanEmbedding():
                return self(module.head, self._get_array(module.embedding.weight)[inputs].mean(1))
            case models.TransformerClassifier():
                tokens = self(module.projection, inputs) + self._get_array(module.positions)
                return self(module.head, self(module.encoder, tokens).mean(1))
            case models.GruClassifier():
                return self(module.head, self._compute_last_gru_state(module.gru, inputs))
            case LateBlocks():
                return self(module.head, self(module.blocks, inputs["maps"]).mean((1, 2)))
        return self._apply_timm_layer(module, inputs)

    def _apply_timm_layer(self, module: Any, maps: Array) -> Array:
        """Matched by name, because timm is optional. BatchNorm is frozen."""
        match type(module).__name__:
            case "BatchNormAct2d":
                variance = self._get_array(module.running_var)
                scale = self._get_array(module.weight) * jax.lax.rsqrt(variance + module.eps)
                shift = self._get_array(module.bias) - self._get_array(module.running_mean) * scale
                return self(module.act, maps * scale + shift)
            case "SqueezeExcite":
                layers = list(module.children())
                return maps * self._apply_in_order(layers, maps.mean((1, 2), keepdims=True))
            case "InvertedResidual" | "ConvBnAct":
                branch = self._apply_in_order(list(module.children()), maps)
                return branch + maps if module.has_skip else branch
        raise NotImplementedError(f"{type(module).__name__} has no JAX translation")

    def _get_array(self, tensor: object) -> Array:
        return self.arrays[id(tensor)]

    def _apply_in_order(self, layers: list[nn.Module], inputs: Array) -> Array:
        return reduce(lambda hidden, layer: self(layer, hidden), layers, inputs)

    def _apply_mlp_to_columns(self, mlp: Iterable[nn.Module], columns: Array) -> Array:
        """With activations `[features, rows]`, XLA's CPU products need fewer transposed copies."""
        for layer in mlp:
            if isinstance(layer, nn.Linear):
                weight, bias = self._get_array(layer.weight), self._get_array(layer.bias)
                columns = weight @ columns + bias[:, None]
            else:
                columns = self(layer, columns)
        return columns

    def _apply_affine(self, inputs: Array, weight: object, bias: object) -> Array:
        return inputs @ self._get_array(weight).T + self._get_array(bias)

    def _apply_dropout(self, inputs: Array, probability: float) -> Array:
        if not probability:
            return inputs
        self.dropout_count += 1
        key = jax.random.fold_in(self.key, self.dropout_count)
        keep = jax.random.bits(key, inputs.shape, jnp.uint16) >= round(probability * 2**16)
        return jnp.where(keep, inputs / (1 - probability), 0)

    def _apply_convolution(self, module: Any, maps: Array) -> Array:
        """For square kernels that are dense or depthwise, with a padding of half their size."""
        kernel, (stride, _) = self._get_array(module.weight), module.stride
        if module.kernel_size == module.stride == (1, 1):
            outputs = maps @ kernel[0, 0]
        elif self.on_cpu and module.groups == 1:
            # vmap makes every convolution a grouped one, for which XLA's CPU kernels are slow.
            patches = jnp.concatenate(
                _list_windows(_pad(maps, len(kernel)), len(kernel), stride), -1
            )
            outputs = patches @ kernel.reshape(-1, kernel.shape[-1])
        elif self.on_cpu:
            outputs = _convolve_depthwise(maps, kernel, stride)
        else:
            outputs = jax.lax.conv_general_dilated(
                maps,
                kernel,
                module.stride,
                [(size, size) for size in module.padding],
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=module.groups,
            )
        return outputs if module.bias is None else outputs + self._get_array(module.bias)

    def _apply_encoder_layer(self, layer: nn.TransformerEncoderLayer, tokens: Array) -> Array:
        attention = layer.self_attn
        projected = self._apply_affine(tokens, attention.in_proj_weight, attention.in_proj_bias)
        heads = projected.reshape(*tokens.shape[:2], 3, attention.num_heads, -1)
        queries, keys, values = heads.transpose(2, 0, 3, 1, 4)
        weights = jax.nn.softmax(queries @ keys.mT * attention.head_dim**-0.5)
        mixed = self._apply_dropout(weights, attention.dropout) @ values
        attended = self(attention.out_proj, mixed.swapaxes(1, 2).reshape(tokens.shape))
        tokens = self(layer.norm1, tokens + self(layer.dropout1, attended))
        hidden = self(layer.dropout, jax.nn.relu(self(layer.linear1, tokens)))
        return self(layer.norm2, tokens + self(layer.dropout2, self(layer.linear2, hidden)))

    def _compute_last_gru_state(self, gru: nn.GRU, sequences: Array) -> Array:
        def update_state(state: Array, projected: Array) -> tuple[Array, None]:
            recurrent = self._apply_affine(state, gru.weight_hh_l0, gru.bias_hh_l0)
            input_reset, input_update, input_new = jnp.split(projected, 3, -1)
            state_reset, state_update, state_new = jnp.split(recurrent, 3, -1)
            reset = jax.nn.sigmoid(input_reset + state_reset)
            update = jax.nn.sigmoid(input_update + state_update)
            candidate = jnp.tanh(input_new + reset * state_new)
            return candidate + update * (state - candidate), None

        projected = self._apply_affine(sequences.swapaxes(0, 1), gru.weight_ih_l0, gru.bias_ih_l0)
        initial = jnp.zeros((len(sequences), gru.hidden_size), sequences.dtype)
        return jax.lax.scan(update_state, initial, projected, unroll=not self.on_cpu)[0]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_depthwise(maps: Array, kernel: Array, stride: int) -> Array:
    """A sum of shifted windows. On a CPU its automatic gradient would be three times slower."""
    return _sum_windows(_pad(maps, len(kernel)), kernel, stride)


def _compute_depthwise_gradients(
    stride: int, operands: tuple[Array, Array], output_gradient: Array
) -> tuple[Array, Array]:
    maps, kernel = operands
    output_gradient, size = jax.lax.optimization_barrier(output_gradient), len(kernel)
    windows = _list_windows(_pad(maps, size), size, stride)
    tap_gradients = [(window * output_gradient).sum((0, 1, 2)) for window in windows]
    # The transposed convolution: zeros between the outputs, and the kernel reversed.
    spacing = [(size // 2, size // 2 + (n - 1) % stride, stride - 1) for n in maps.shape[1:3]]
    spaced = jax.lax.pad(
        output_gradient, jnp.zeros((), maps.dtype), [(0, 0, 0), *spacing, (0, 0, 0)]
    )
    maps_gradient = _sum_windows(spaced, kernel[::-1, ::-1], 1)
    return maps_gradient, jnp.stack(tap_gradients).reshape(kernel.shape)


_convolve_depthwise.defvjp(
    lambda maps, kernel, stride: (_convolve_depthwise(maps, kernel, stride), (maps, kernel)),
    _compute_depthwise_gradients,
)


def _sum_windows(padded: Array, kernel: Array, stride: int) -> Array:
    # Without the barriers, XLA would recompute the neighbouring layers for every window.
    windows = _list_windows(jax.lax.optimization_barrier(padded), len(kernel), stride)
    terms = map(jnp.multiply, windows, kernel.reshape(-1, kernel.shape[-1]))
    total: Array = jax.lax.optimization_barrier(reduce(jnp.add, terms))
    return total


def _list_windows(padded: Array, kernel_size: int, stride: int) -> list[Array]:
    """The inputs that each position of the kernel multiplies, in row-major order."""
    height, width = (length - kernel_size + 1 for length in padded.shape[1:3])
    return [
        padded[:, top : top + height : stride, left : left + width : stride]
        for top, left in product(range(kernel_size), repeat=2)
    ]


def _pad(maps: Array, kernel_size: int) -> Array:
    return jnp.pad(maps, [(0, 0), *[(kernel_size // 2, kernel_size // 2)] * 2, (0, 0)])
