"""Losses of one member, from logits `[rows, heads, classes]` to `[rows, heads]`.

Each is hashable by its settings, so that equal losses share a pack, and safe in a CUDA graph.
A teacher's logit of -inf is a probability of zero.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.special import entr

from fednbo.errors import InputError

# Finite stand-ins for -inf, whose product with zero is NaN. A masked class ranks below the rest.
IMPOSSIBLE_LOGIT, MASKED_LOGIT = -1e20, -1e30
VARIANCE_EPSILON = 1e-6  # keeps the gradient finite where all of a row's logits are equal


@dataclass(frozen=True)
class KlDistillation:
    """T² × KL(teacher ‖ student) at temperature T (Hinton et al., 2015)."""

    temperature: float = 2.0

    def __call__(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        teacher = (teacher_logits / self.temperature).softmax(-1)
        log_student = (student_logits / self.temperature).log_softmax(-1)
        divergence = teacher.xlogy(teacher).sum(-1) - (teacher * log_student).sum(-1)
        return self.temperature**2 * divergence


@dataclass(frozen=True)
class DecoupledDistillation:
    """Decoupled KD (Zhao et al., 2022): T² × (α × TCKD + β × NCKD).

    Anchors have no labels, so the target class is the teacher's argmax. NCKD is zero with two
    classes, and where the teacher gives every other class a probability of zero.

    Attributes:
        temperature: T.
        target_weight: α, of the KL divergence between the pairs (target class, all others).
        non_target_weight: β, of the KL divergence among the other classes.
    """

    temperature: float = 2.0
    target_weight: float = 1.0
    non_target_weight: float = 8.0

    def __call__(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        # The teacher's terms have no member axis. The student's are one softmax and two sums.
        teacher = teacher_logits.clamp(min=IMPOSSIBLE_LOGIT) / self.temperature
        top, target = teacher.max(-1, keepdim=True)
        is_target = torch.zeros_like(teacher).scatter(-1, target, 1)
        target_mask = is_target * MASKED_LOGIT
        teacher_others = teacher + target_mask
        others = teacher_others.softmax(-1)
        teacher_log_odds = teacher_others.logsumexp(-1) - top.squeeze(-1)
        others_mass = teacher_log_odds.sigmoid()

        student_others = torch.add(target_mask, student_logits, alpha=1 / self.temperature)
        cross_entropy = (student_others.log_softmax(-1) * -others).sum(-1)
        # log(others' mass / target's): the cross-entropy already holds the others' logsumexp.
        contrast = (others - is_target) / self.temperature
        log_odds = (student_logits * contrast).sum(-1) + cross_entropy

        target_divergence = functional.softplus(log_odds, threshold=40) - others_mass * log_odds
        alpha = self.temperature**2 * self.target_weight
        beta = self.temperature**2 * self.non_target_weight
        betas = (teacher_log_odds > IMPOSSIBLE_LOGIT / 2 / self.temperature).to(top.dtype) * beta
        entropy = alpha * (entr(others_mass) + entr(1 - others_mass)) + betas * entr(others).sum(-1)
        return torch.add(betas * cross_entropy - entropy, target_divergence, alpha=alpha)


@dataclass(frozen=True)
class StandardizedDistillation:
    """Logit standardisation (Sun et al., 2024): `loss` on the z-scores of both models' logits."""

    loss: Callable[[Tensor, Tensor], Tensor] = KlDistillation()

    def __call__(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        class_count = student_logits.shape[-1]
        check_standardizable(class_count)
        is_finite = teacher_logits.isfinite()
        finite_count = is_finite.sum(-1, keepdim=True).to(teacher_logits.dtype)
        teacher_mean = teacher_logits.where(is_finite, 0).sum(-1, keepdim=True) / finite_count
        teacher = _normalize((teacher_logits - teacher_mean).where(is_finite, 0), finite_count)
        student = _normalize(student_logits - student_logits.mean(-1, keepdim=True), class_count)
        return self.loss(student, teacher.where(is_finite, -math.inf))


def _normalize(deviations: Tensor, class_count: Tensor | int) -> Tensor:
    variance = (deviations * deviations).sum(-1, keepdim=True) / class_count
    return deviations * (variance + VARIANCE_EPSILON).rsqrt()


def check_standardizable(class_count: int) -> None:
    """Raise an `InputError` if the z-scores of `class_count` logits have no gradient."""
    if class_count < 3:
        raise InputError(
            f"logit_standardization needs at least 3 classes, and the task has {class_count}: the "
            "z-scores of two logits are always -1 and 1, so the student would not learn from "
            "them. Set logit_standardization = false."
        )


@dataclass(frozen=True)
class SmoothedCrossEntropy:
    """Cross-entropy with labels `[rows, heads]`, of whose mass `smoothing` is spread evenly."""

    smoothing: float = 0.0

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        log_probabilities = logits.log_softmax(-1)
        label_terms = log_probabilities.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
        if not self.smoothing:
            return -label_terms
        return (self.smoothing - 1) * label_terms - self.smoothing * log_probabilities.mean(-1)
