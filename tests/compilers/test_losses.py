"""The built-in loss options and overridden losses, against formulas and a float64 plain loop."""

import math
import runpy
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from pydantic import PrivateAttr, ValidationError
from torch import nn
from torch.nn import functional

import fednbo
from fednbo import Engine, Given, InputError, JointDistillation, Need, PureDistillation
from fednbo.baselines.meta import MetaDigest
from fednbo.compilers import gradient
from fednbo.compilers.controls import TargetOnly
from fednbo.compilers.gradient import Local
from fednbo.compilers.losses import DecoupledDistillation, KlDistillation, StandardizedDistillation
from fednbo.compilers.refined import Refined
from fednbo.schema import Modality, Schema
from fednbo.training import Anchors, Answered, Recipe, Rows

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
Standardized = runpy.run_path(str(EXAMPLES / "standardized.py"))["Standardized"]
STEPS, RATE = 8, 0.02


def make_given(method, head_count=1, class_count=4, device="cpu", cuda_graph=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, head_count * class_count))
    schema = Schema(
        modalities={"x": Modality(shape=(6,))},
        heads=tuple("xyz"[:head_count]),
        classes=tuple("abcd"[:class_count]),
    )
    anchors = Answered(torch.randn(24, 6), 3 * torch.randn(24, head_count, class_count))
    fits = [Rows(torch.randn(n, 6), torch.randint(class_count, (n, head_count))) for n in (7, 3)]
    granted = {
        Need.HANDOFF: Anchors(anchors, None, 0),
        Need.FIT_LABELS: fits,
        Need.TARGET_INPUTS: [fit.inputs for fit in fits],
    }
    engine = Engine(device=device, precision="float64", cuda_graph=cuda_graph)
    clients = ["large", "small"] if method.per_client else []
    return Given(model.double(), schema, 0, engine, clients, granted)


def compute_kl(student, teacher):
    """Of one row's probabilities."""
    return sum(p * (p / q).log() for q, p in zip(student, teacher, strict=True) if p > 0)


def compute_row_kd(student, teacher, temperature=2):
    return temperature**2 * compute_kl(*((z / temperature).softmax(0) for z in (student, teacher)))


def compute_row_dkd(student, teacher, temperature=2, alpha=1, beta=8):
    """The definition in probabilities, for one row and head."""
    q, p = ((logits / temperature).softmax(0) for logits in (student, teacher))
    is_other = torch.arange(len(p)) != p.argmax()
    loss = alpha * compute_kl(*([r[~is_other].sum(), r[is_other].sum()] for r in (q, p)))
    if p[is_other].sum() > 0:
        loss = loss + beta * compute_kl(*(r[is_other] / r[is_other].sum() for r in (q, p)))
    return temperature**2 * loss


def standardize_row(logits):
    finite = logits[logits.isfinite()]
    return (logits - finite.mean()) / (finite.var(correction=0) + 1e-6).sqrt()


def standardize_before(loss):
    return lambda student, teacher: loss(standardize_row(student), standardize_row(teacher))


def map_rows(loss, logits, targets):
    pairs = zip(logits.flatten(0, 1), targets.flatten(0, 1), strict=True)
    return torch.stack([loss(*pair) for pair in pairs]).view(logits.shape[:2])


def train_plainly(given, fit, distillation, supervised=functional.cross_entropy):
    model, anchors = deepcopy(given.model), given.anchors.fit
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    terms = [(distillation, anchors.inputs, anchors.responses.double())] if distillation else []
    terms += [(supervised, fit.inputs, fit.labels)] if fit else []
    for _ in range(STEPS):
        optimizer.zero_grad()
        for loss, inputs, targets in terms:
            logits = model(inputs.double()).view(-1, *anchors.responses.shape[1:])
            map_rows(loss, logits, targets).mean().backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("loss", "row_loss", "class_count"),
    [
        (KlDistillation(), compute_row_kd, 4),
        (DecoupledDistillation(), compute_row_dkd, 2),
        (DecoupledDistillation(3, 0.5, 2), lambda *pair: compute_row_dkd(*pair, 3, 0.5, 2), 4),
        (StandardizedDistillation(), standardize_before(compute_row_kd), 4),
        (StandardizedDistillation(DecoupledDistillation()), standardize_before(compute_row_dkd), 4),
    ],
)
def test_losses_match_their_definitions_with_zero_probabilities(loss, row_loss, class_count):
    torch.manual_seed(0)
    student, teacher = 3 * torch.randn(2, 6, 2, class_count, dtype=torch.float64)
    teacher[0, :, 1:] = teacher[1, :, 0] = -math.inf
    teacher[2] = student[3] = 0
    student.requires_grad_()
    actual, expected = loss(student, teacher), map_rows(row_loss, student, teacher)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(values.sum(), student) for values in (actual, expected)]
    torch.testing.assert_close(*gradients)


def test_decoupled_kd_is_accurate_in_float32_for_confident_models():
    student = torch.tensor([[[400.0, 0, 2]], [[-400.0, 0, 2]]], requires_grad=True)
    teacher = torch.tensor([[[60.0, 1, 0]], [[60.0, 1, 0]]])
    actual = DecoupledDistillation()(student, teacher)
    expected = map_rows(compute_row_dkd, student.double(), teacher.double())
    torch.testing.assert_close(actual, expected.float())
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), student) for v in (actual, expected)))


class Idiomatic(JointDistillation):
    """Written with the functions that the engine replaces, and in-place changes."""

    def compute_distillation_loss(self, student_logits, teacher_logits):
        teacher_logits /= 2
        log_student = functional.log_softmax(student_logits / 2, dim=-1)
        teacher = torch.softmax(teacher_logits, dim=2)
        return 4 * functional.kl_div(log_student, teacher, reduction="none").sum(-1)

    def compute_supervised_loss(self, logits, labels):
        targets = functional.one_hot(labels, logits.shape[-1])
        return -(targets * logits.log_softmax(dim=-1)).sum(-1)


class Flattening(JointDistillation):
    def compute_distillation_loss(self, student_logits, teacher_logits):
        student_logits /= 2
        return super().compute_distillation_loss(2 * student_logits, teacher_logits)

    def compute_supervised_loss(self, logits, labels):
        flat = logits.view(-1, logits.shape[-1])
        return functional.cross_entropy(flat, labels.view(-1), reduction="none").view(labels.shape)


def compute_smoothed(logits, label):
    return functional.cross_entropy(logits, label, label_smoothing=0.2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("head_count", [1, 2])
@pytest.mark.parametrize(
    ("method", "losses"),
    [
        (JointDistillation(distillation="decoupled"), [compute_row_dkd]),
        (PureDistillation(distillation="decoupled"), [compute_row_dkd]),
        (JointDistillation(logit_standardization=True), [standardize_before(compute_row_kd)]),
        (JointDistillation(label_smoothing=0.2), [compute_row_kd, compute_smoothed]),
        (Local(label_smoothing=0.2), [None, compute_smoothed]),
        (Standardized(), [standardize_before(compute_row_kd)]),
        (Idiomatic(), [compute_row_kd]),
        (Flattening(), [compute_row_kd]),
    ],
)
def test_training_matches_a_plain_loop(method, losses, head_count, device):
    given = make_given(method, head_count, device=device)
    models = method.replace(steps=STEPS, rate=RATE).compile(given)
    for model, fit in zip(models, given.fit if given.clients else [None], strict=True):
        torch.testing.assert_close(model.weights, train_plainly(given, fit, *losses))


def test_an_override_is_called_once_a_step_for_the_whole_pack(caplog, recwarn):
    calls = []

    class Counting(Idiomatic):
        def compute_distillation_loss(self, student_logits, teacher_logits):
            calls.append(student_logits.shape)
            return super().compute_distillation_loss(student_logits, teacher_logits)

    grid = [Counting(steps=5, rate=r, kd_weight=w) for r in (0.01, 0.02) for w in (1, 3)]
    assert len(list(Counting.compile_grid(grid, make_given(Counting, 2)))) == 8
    assert calls == [(24, 2, 4)] * 6  # the steps, and the test on synthetic rows
    assert "one member at a time" not in caplog.text
    assert not recwarn


class ScaledByField(JointDistillation):
    scale: float = 1.0

    def get_scale(self):
        return self.scale

    def compute_distillation_loss(self, student_logits, teacher_logits):
        return self.get_scale() * super().compute_distillation_loss(student_logits, teacher_logits)


class ScaledByRate(ScaledByField):
    def get_scale(self):
        try:
            return 100 * self.rate
        except Exception:
            return 1.0


class ScaledByDump(ScaledByField):
    def get_scale(self):
        return self.model_dump()["steps"]


class ScaledByPrivateState(ScaledByField):
    _scale: float = PrivateAttr()

    def model_post_init(self, context):
        self._scale = 100 * self.rate

    def get_scale(self):
        return self._scale


@pytest.mark.parametrize(
    ("kind", "training_count"),
    [(ScaledByField, 2), (ScaledByRate, 2), (ScaledByDump, 8), (ScaledByPrivateState, 8)],
)
def test_points_share_a_training_unless_the_loss_reads_what_they_vary(
    kind, training_count, monkeypatch
):
    finished, train = [], gradient.train

    def train_and_count(*arguments):
        yield from train(*arguments)
        finished.append(arguments)

    monkeypatch.setattr(gradient, "train", train_and_count)
    grid = [kind(steps=s, rate=r, scale=c) for s in (3, 6) for r in (0.01, 0.05) for c in (1, 5)]
    given = make_given(kind)
    results = list(kind.compile_grid(grid, given))
    assert (len(results), len(finished)) == (16, training_count)
    models = {(point, client): model for point, client, model in results}
    for point, method in enumerate(grid):
        for client, expected in enumerate(method.compile(given)):
            torch.testing.assert_close(models[point, client].weights, expected.weights)


def test_only_built_in_and_declared_losses_are_capturable():
    class Inheriting(Standardized):
        pass

    given = make_given(Idiomatic)
    assert JointDistillation().build_recipe(given) == JointDistillation().recipe(given)
    for method, expected in [
        (JointDistillation(distillation="decoupled", label_smoothing=0.1), True),
        (Standardized(), True),
        (Inheriting(), False),
        (Idiomatic(distillation="decoupled"), False),
    ]:
        assert method.build_recipe(given).is_capturable == expected


def test_a_direct_subclass_of_gradient_method_gets_its_override():
    class Regression(fednbo.GradientMethod):
        needs, per_client = frozenset({Need.HANDOFF}), False

        def recipe(self, given):
            return Recipe(STEPS)

        def distillation_weight(self):
            return 1.0

        def compute_distillation_loss(self, student_logits, teacher_logits):
            return (student_logits - teacher_logits).square().mean(-1)

    given = make_given(Regression)
    [model] = Regression(rate=RATE).compile(given)
    torch.testing.assert_close(model.weights, train_plainly(given, None, functional.mse_loss))


def test_the_methods_own_loss_selects_the_checkpoint_and_the_pilot_rate():
    def compute_opposite(self, student_logits, teacher_logits):
        return KlDistillation()(student_logits, -teacher_logits)

    for base, settings in (PureDistillation, {"rate": RATE}), (Refined, {"temperature": 2}):
        opposite = type("Opposite", (base,), {"compute_distillation_loss": compute_opposite})
        weights = []
        for kind, sign in (opposite, 1), (base, -1):
            given = make_given(base)
            anchors = Answered(given.anchors.fit.inputs, sign * given.anchors.fit.responses)
            given.granted[Need.HANDOFF] = Anchors(anchors, anchors, 0)
            [model] = kind(steps=16, **settings).compile(given)
            weights.append(model.weights)
        torch.testing.assert_close(*weights)


def test_target_only_trains_with_its_override():
    class Smoothed(TargetOnly):
        def compute_supervised_loss(self, logits, labels):
            return Local(label_smoothing=0.2).compute_supervised_loss(logits, labels)

    given = make_given(Smoothed)
    model, _ = Smoothed(steps=STEPS, rate=RATE, adaptation_rate=1e-12).compile(given)
    expected = train_plainly(given, given.fit[0], None, compute_smoothed)
    torch.testing.assert_close(model.state_dict(), expected)


def test_options_that_cannot_work_are_refused():
    method = PureDistillation(logit_standardization=True)
    with pytest.raises(InputError, match="needs at least 3 classes"):
        method.compile(make_given(method, class_count=2))
    with pytest.raises(ValidationError, match="own dual loss"):
        MetaDigest(distillation="decoupled")
