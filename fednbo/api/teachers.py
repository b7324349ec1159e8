"""Asking any kind of teacher for logits, and refusing answers that are not logits."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from fednbo.api.arrays import is_table, label_text
from fednbo.api.modules import in_eval_mode, looks_up_tokens, reading
from fednbo.api.preprocess import default_input
from fednbo.api.public import Public
from fednbo.errors import InputError, suggestion
from fednbo.federation.bank import GLOBAL
from fednbo.handoff import Table
from fednbo.schema import Array, Columns, Modality
from fednbo.training import get_logits
from fednbo.training.inputs import moved

# log(0) is stored this far below a row's largest logit, which is a probability ratio of 1e-13.
ZERO_PROBABILITY_GAP = 30.0


@dataclass(frozen=True)
class Teachers:
    """What fills each table: a module, another callable, or logits that are already there."""

    by_table: dict[Table, Any]
    modalities: dict[str, Modality]

    @classmethod
    def of(
        cls, teacher: Any, modalities: dict[str, Modality], subsets: Iterable[Sequence[str]]
    ) -> Self:
        by_table = {}
        wanted = [[names] if isinstance(names, str) else names for names in subsets]
        wanted = wanted or [list(modalities)]
        for key, own in (teacher if isinstance(teacher, Mapping) else {GLOBAL: teacher}).items():
            name, seen = (GLOBAL, [key]) if isinstance(key, tuple) else (key, wanted)
            if not callable(own) and hasattr(own, "predict_proba"):
                own = _Classifier(own)
            has_rows = isinstance(own, list) or getattr(own, "shape", None)
            if not callable(own) and (not has_rows or len(seen) > 1):
                raise InputError(
                    f"The teacher '{name}' is a {type(own).__name__}. Give a module, a function "
                    "that gives logits, or one array of logits for each subset."
                )
            for names in seen:
                for unknown in set(names) - modalities.keys():
                    hint = suggestion(unknown, modalities)
                    raise InputError(f"The public inputs have no modality '{unknown}'. {hint}")
                table = {"teacher": name, "modalities": [m for m in modalities if m in names]}
                by_table[Table.parse(table, "export")] = own
        if not by_table:
            raise InputError("There is no teacher. Give at least one.")
        return cls(by_table, modalities)

    def classes(self, given: Sequence[object] | None) -> list[str] | None:
        """Their names. A scikit-learn model or a table of logits knows the order of its own."""
        names = None if given is None else list(map(label_text, given))
        for teacher in self.by_table.values():
            fitted = getattr(_owner(teacher), "classes_", ())
            own = list(map(label_text, teacher.columns if is_table(teacher) else fitted))
            names = own if names is None and own else names
            if names and own != names and sorted(own) == sorted(names):
                raise InputError(
                    f"A teacher's logits are in the order {own}, but the classes are given as "
                    f"{names}. Use one order."
                )
        return names

    def ask(self, batch: Public, start: int) -> dict[Table, Array]:
        """Float32 logits, [rows, heads, classes], for the batch that follows `start` rows."""
        rows, answers = len(next(iter(batch.raw.values()))), {}
        for table, teacher in self.by_table.items():
            name = "The teacher" if table.teacher == GLOBAL else f"The teacher '{table.teacher}'"
            if callable(teacher):
                named = {each: self._input(teacher, batch, each) for each in table.modalities}
                with torch.no_grad(), in_eval_mode(teacher), reading(name):
                    answer = teacher(named if batch.is_named else named.popitem()[1])
            elif len(answer := teacher[start : start + rows]) < rows:
                raise InputError(
                    f"There are {len(teacher)} rows of logits, and more public inputs. Give one "
                    "for each, in the same order; a table's first line names its columns."
                )
            answers[table] = _as_logits(answer, rows, start, name)
        return answers

    def check_order_is_kept(self, inputs: Any) -> None:
        if not isinstance(inputs, DataLoader) or all(map(callable, self.by_table.values())):
            return
        is_stream = isinstance(inputs.dataset, IterableDataset)
        if not (is_stream or isinstance(inputs.sampler, SequentialSampler)):
            raise InputError(
                "The loader has a sampler or shuffles, so its rows would not meet their own "
                "logits. Give one with shuffle=False."
            )

    def check_none_left(self, rows: int) -> None:
        for logits in self.by_table.values():
            if not callable(logits) and len(logits) != rows:
                raise InputError(
                    f"There are {len(logits)} rows of logits for {rows} public inputs. "
                    "Give one for each, in the same order."
                )

    def _input(self, teacher: Any, batch: Public, name: str) -> Any:
        """A module gets tensors like its weights. Anything else gets the caller's own types."""
        modality, given, raw = self.modalities[name], batch.given[name], batch.raw[name]
        if isinstance(teacher, nn.Module) and modality.storage == "array":
            like = next((w for w in teacher.parameters() if w.is_floating_point()), torch.empty(0))
            tensor = default_input(name, raw, modality, looks_up_tokens(teacher))
            return moved(tensor, like.device, like.dtype)
        if torch.is_tensor(given):  # a copy either way, since the teacher may work in place
            if not modality.is_scaled:
                return given.clone()
            return torch.as_tensor(modality.scaled(raw), device=given.device)
        inputs = modality.scaled(raw) if modality.is_scaled else copy(given)
        return _by_fitted_columns(teacher, inputs, modality.columns)


@dataclass(frozen=True)
class _Classifier:
    """Any model in scikit-learn's style. Many have no `predict_log_proba`."""

    model: Any

    def __call__(self, inputs: Any) -> Array:
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.model.predict_proba(inputs)))


def _owner(teacher: Any) -> Any:
    """The model whose method the teacher is."""
    return teacher.model if isinstance(teacher, _Classifier) else getattr(teacher, "__self__", None)


def _by_fitted_columns(teacher: Any, inputs: Any, columns: Columns | None) -> Any:
    """A model that was fitted on a data frame gets those columns, by name and in its order."""
    fitted = list(getattr(_owner(teacher), "feature_names_in_", ()))
    if not columns or sorted(fitted) != sorted(columns.numbers) or columns.categories:
        return inputs
    import pandas as pd

    if not is_table(inputs):
        inputs = pd.DataFrame(inputs[:, : len(fitted)], columns=columns.numbers)
    return inputs[fitted]


def _is_batch(value: object, row_count: int) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) == row_count


def _as_logits(answer: Any, rows: int, start: int, name: str) -> Array:
    answer = getattr(answer, "logits", answer)  # as transformers' models return them
    # A list, or a tuple of rows, is the logits themselves.
    is_tuple = isinstance(answer, tuple) and answer and _is_batch(answer[0], rows)
    if is_tuple or isinstance(answer, Mapping):
        answer = get_logits(answer)
    if torch.is_tensor(answer):
        answer = answer.detach().cpu().float().numpy()
    try:
        logits = np.array(answer, np.float32)
    except (ValueError, TypeError):
        raise InputError(
            f"{name} gave a {type(answer).__name__}, not an array of logits."
        ) from None
    if logits.ndim not in (2, 3) or len(logits) != rows or logits.shape[-1] < 2:
        raise InputError(
            f"{name} gave the shape {logits.shape} for {rows} inputs, from row {start} on. Give "
            "one logit for each class, as [rows, classes] or [rows, heads, classes]. A single "
            "binary logit z becomes the pair (0, z)."
        )
    logits = logits.reshape(rows, -1, logits.shape[-1])
    top = logits.max(-1, keepdims=True)
    if not np.isfinite(top).all():
        row = start + int(np.isfinite(top).all(axis=(1, 2)).argmin())
        raise InputError(
            f"{name} gave NaN or infinity for row {row} (counting from 0). Check that input, and "
            "the teacher's weights."
        )
    if not start and logits.min() >= 0 and np.allclose(logits.sum(-1), 1, atol=0.02):
        raise InputError(
            f"{name} gave probabilities: each row is positive and sums to 1. Give logits or "
            "log-probabilities, for instance by taking the logarithm or with predict_log_proba."
        )
    lowest = np.where(np.isinf(logits), top - ZERO_PROBABILITY_GAP, logits).min(-1, keepdims=True)
    return np.asarray(np.maximum(logits, lowest))
