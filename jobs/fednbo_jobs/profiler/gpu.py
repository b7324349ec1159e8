"""The comparisons that matter on a GPU. They also run on a CPU, which is how they are tested."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fednbo.training import Anchors, Answered, Engine, Member, Rows, resolve, train
from fednbo_jobs.profiler.scaling import Figure
from fednbo_jobs.profiler.sensors import Readings, gpu_uuid, watching
from fednbo_jobs.profiler.settings import Profile
from fednbo_jobs.profiler.timing import interleave
from fednbo_jobs.profiler.workloads import (
    LARGE_BATCH,
    LEARNING_RATE,
    TEMPERATURE,
    make_problem,
)
from fednbo_kernels.loss import distillation_loss

ANCHORS, ANCHOR_BATCH, FIT_ROWS = LARGE_BATCH
VALIDATION_ANCHORS = 512
ACCURACY_STEPS = 200


def gpu_figures(settings: Profile) -> list[Figure]:
    students = [name for name in ("mlp-pixel", "cnn") if name in settings.list_workloads("gpu")]
    return [
        *(figure for name in students for figure in pure_distillation(settings, name)),
        *fused_loss(settings),
        *precision_accuracy(settings),
    ]


def pure_distillation(settings: Profile, workload: str, epochs: int = 100) -> list[Figure]:
    """The paper's compilation of one student, validated after every epoch."""
    engine = Engine(device=settings.device)
    device = resolve(engine).device
    problem = make_problem(workload, 0, ANCHORS + VALIDATION_ANCHORS)
    anchors = Anchors(
        problem.get_anchors(slice(ANCHORS)), problem.get_anchors(slice(ANCHORS, None)), 0
    )
    per_epoch = ANCHORS // ANCHOR_BATCH

    def compile_student(cuda_graph: bool, epochs: int) -> None:
        student = Member("student", 0, 8e-4, kd_weight=1.0)
        plan = replace(problem.make_recipe(epochs * per_epoch), validate_every=per_epoch)
        list(train(problem.model, [student], plan, anchors, engine.replace(cuda_graph=cuda_graph)))

    calls = {}
    for name, cuda_graph in ("CUDA graph off", False), ("CUDA graph on", True):
        compile_student(cuda_graph, 1)
        calls[name] = partial(compile_student, cuda_graph, epochs)
    readings, uuid = {name: Readings() for name in calls}, gpu_uuid(device)
    timings = interleave(
        calls, device, settings.search_repeats, 0, lambda name: watching(uuid, readings[name])
    )
    figures = []
    for name, timing in timings.items():
        measure = f"pure KD, {epochs} epochs, {name}"
        figures.append(Figure(measure, workload, timing.median_s, "s"))
        if joules := readings[name].summary(timing.calls)["energy_per_compilation_j"]:
            figures.append(Figure(measure, workload, joules, "J"))
    return figures


def fused_loss(settings: Profile, members: int = 1000) -> list[Figure]:
    """The loss and its gradient in one call, against the same through autograd."""
    placement = resolve(Engine(device=settings.device))
    device, classes = placement.device, 10
    logits = torch.randn(members, 1, classes, ANCHOR_BATCH + FIT_ROWS).to(*placement)
    responses = torch.randn(1, classes, ANCHOR_BATCH, device=device)
    labels = torch.randint(classes, (members, 1, FIT_ROWS), device=device)
    weights = torch.full(labels.shape, 1 / FIT_ROWS, device=device)
    arguments = logits, responses, labels, weights, torch.ones(members, device=device), TEMPERATURE
    calls = {loss: partial(loss, *arguments) for loss in (distillation_loss, eager_loss)}
    for call in calls.values():
        call()
    fused, eager = interleave(calls, device, settings.repeats, settings.seconds).values()
    subject = f"{members:,} members, {classes} classes"
    return [Figure("fused loss against eager", subject, eager.median_s / fused.median_s, "×")]


def eager_loss(
    logits: Tensor,
    responses: Tensor,
    labels: Tensor,
    row_weights: Tensor,
    kd_weights: Tensor,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """`distillation_loss` for one head, as one would write it with autograd."""
    logits = logits.detach().requires_grad_()
    on_anchors, on_fit = logits[:, 0].float().split([responses.shape[-1], labels.shape[-1]], 2)
    teacher = F.log_softmax(responses / temperature, 1)
    student = F.log_softmax(on_anchors / temperature, 1)
    kl = F.kl_div(student, teacher, reduction="none", log_target=True).sum((1, 2))
    supervised = F.cross_entropy(on_fit, labels[:, 0], reduction="none") * row_weights[:, 0]
    loss = kl * kd_weights * (temperature**2 / responses.shape[-1]) + supervised.sum(1)
    return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]


def precision_accuracy(settings: Profile, members: int = 200) -> list[Figure]:
    """Mean accuracy of joint KD on scikit-learn's bundled digits, in mixed and full precision."""
    from sklearn.datasets import load_digits
    from sklearn.linear_model import LogisticRegression

    pixels, digits = load_digits(return_X_y=True)
    inputs, labels = torch.tensor(pixels / 16).float(), torch.tensor(digits)
    random = torch.Generator().manual_seed(0)
    source, public, own, query = torch.randperm(len(labels), generator=random).chunk(4)
    teacher = LogisticRegression(max_iter=1000).fit(inputs[source], labels[source])
    responses = torch.tensor(teacher.decision_function(inputs[public])).float()
    anchors = Anchors(Answered(inputs[public], responses[:, None]), None, seed=0)
    fits = (own[torch.randperm(len(own), generator=random)[:FIT_ROWS]] for _ in range(members))
    pack = [
        Member(
            str(index), index, LEARNING_RATE, Rows(inputs[fit], labels[fit, None]), kd_weight=1.0
        )
        for index, fit in enumerate(fits)
    ]
    problem, figures = make_problem("mlp-64", 0), []
    recipe = problem.make_recipe(settings.steps or ACCURACY_STEPS)
    for precision in "float32", "mixed":
        engine = Engine().replace(device=settings.device, precision=precision)
        results = train(problem.model, pack, recipe, anchors, engine)
        is_correct = torch.stack(
            [result(inputs[query]).argmax(1) == labels[query] for result in results]
        )
        measure = f"mean accuracy in {str(resolve(engine).dtype).removeprefix('torch.')}"
        accuracy_pct = 100 * float(is_correct.float().mean())
        figures.append(Figure(measure, "mlp-64 on digits", accuracy_pct, "%"))
    return figures
