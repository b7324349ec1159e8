"""Copying a user's module, whatever tensors it holds."""

from copy import deepcopy
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy


def copy_model[M: nn.Module](model: M) -> M:
    """Return `deepcopy(model)`, also with lazy buffers or computed tensors, which that refuses."""
    copies: dict[int, Any] = {
        id(buffer): UninitializedBuffer(dtype=buffer.dtype)  # type: ignore[call-arg]
        for buffer in model.buffers()
        if is_lazy(buffer)
    }
    for part in model.modules():  # such as the weight under `weight_norm` or pruning
        for value in chain(vars(part).values(), part.buffers(recurse=False)):
            if isinstance(value, Tensor) and not is_lazy(value) and not value.is_leaf:
                copies[id(value)] = value.detach().clone()
    return deepcopy(model, copies)


def copy_with_dense_gradients[M: nn.Module](model: M) -> M:
    """Return a copy whose embeddings give the same gradients densely, as every optimiser takes."""
    copy = copy_model(model)
    for part in copy.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            part.sparse = False
    return copy
