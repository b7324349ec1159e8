"""The tasks that search, compile and predict."""

from dataclasses import asdict, dataclass
from functools import cache

from fednbo.compilers.base import Need
from fednbo.compilers.source import SourceStage
from fednbo.data.roles import Role
from fednbo.evaluation.clients import NO_TEACHER
from fednbo.federation.bank import GLOBAL
from fednbo_jobs.graph import source_input
from fednbo_jobs.planning.builder import Builder
from fednbo_jobs.study.parts import stage_part
from fednbo_jobs.study.policies import Policy, sees


@dataclass(frozen=True)
class Shard:
    role: Role
    start: int
    stop: int

    def __str__(self) -> str:
        return f"{self.role} {self.start + 1}–{self.stop}"


@dataclass(frozen=True)
class Candidate:
    policy: str
    architecture: str
    seed: int
    teacher: str

    def __str__(self) -> str:
        teacher = "" if self.teacher in (NO_TEACHER, GLOBAL) else f", {self.teacher}"
        return f"{self.policy}, {self.architecture}, seed {self.seed}{teacher}"


class Candidates:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.settings, self.policies = (
            builder,
            builder.settings,
            builder.study.policies,
        )
        self.architectures = {n: part.to_json() for n, part in builder.study.architectures.items()}
        self.grids = {key: [p.to_json() for p in own.grid] for key, own in self.policies.items()}
        self.choice, self.shared = cache(self._choice), cache(self._shared)

    def of(self, policy: Policy, seed: int) -> list[Candidate]:
        """One for each teacher, if the policy learns from any."""
        needs, teachers = sees(policy, self.policies), [NO_TEACHER]
        if needs & {Need.HANDOFF, Need.BANK, Need.FIT_RESPONSES}:
            # A source stage knows only the global teacher.
            teachers = [GLOBAL] if Need.SOURCE_STAGE in needs else self.builder.teachers
        return [Candidate(policy.name, policy.architecture, seed, name) for name in teachers]

    def predictions(self, candidate: Candidate, role: Role, after: tuple[str, ...]) -> list[str]:
        if self._policy(candidate).method.per_client:
            return [
                self._training("compile", candidate, shard, after) for shard in self._shards(role)
            ]
        shard, architecture = self._whole(role), self.architectures[candidate.architecture]
        settings = {"architecture": architecture, "shard": asdict(shard)}
        label, inputs = f"{candidate}, {shard}", {"start": self.shared(candidate)}
        inputs |= self._features(candidate, shard, after)
        function = "training:predict_shard"
        return [
            self.builder.add_on_engine("predict", label, function, settings, inputs, after=after)
        ]

    def teacher_predictions(self, seed: int, role: Role, after: tuple[str, ...]) -> str:
        shard = self._whole(role)
        settings, inputs = {"shard": asdict(shard)}, {"bank": self.builder.bank(seed)}
        inputs |= self.builder.features(self.builder.study.teacher.value, role, after=after)
        label, function = f"teachers, seed {seed}, {shard}", "bank:predict_teachers"
        return self.builder.add_on_engine("predict", label, function, settings, inputs, after=after)

    def search(self, candidate: Candidate, shard: Shard) -> str:
        """Every point of the policy's grid, on these clients."""
        return self._training("search", candidate, shard)

    def _choice(self, name: str, architecture: str) -> str | None:
        """A policy's search, if it has one: first seed and teacher, on development clients."""
        policy, role = self.policies[name, architecture], Role.DEVELOPMENT
        if len(policy.grid) == 1:
            return None
        candidate = self.of(policy, self.settings.seeds[0])[0]
        shards = self._shards(role) if policy.method.per_client else [self._whole(role)]
        inputs = {f"search/{s.start}": self.search(candidate, s) for s in shards}
        grid = [point["settings"] for point in self.grids[name, architecture]]
        points = [{key: point[key] for key in policy.searched} for point in grid]
        settings, label = (
            {"metric": self.settings.metric, "points": points},
            f"{name}, {architecture}",
        )
        return self.builder.add(
            "choose", label, "scoring:choose", settings, self.builder.population | inputs
        )

    def _shared(self, candidate: Candidate) -> str:
        return self._training("shared", candidate)

    def _training(
        self,
        stage: str,
        candidate: Candidate,
        shard: Shard | None = None,
        after: tuple[str, ...] = (),
    ) -> str:
        policy, anchors = self._policy(candidate), self.settings.anchors
        inputs = self._granted(candidate)
        if shard:
            inputs |= self._features(candidate, shard, after)
        if not shard or policy.method.needs & {Need.HANDOFF, Need.PUBLIC_LABELS}:
            inputs |= self._features(candidate, None)
        steps = [point.value.planned_steps(anchors.keep or anchors.fitted) for point in policy.grid]
        if stage != "search":
            steps = [max(steps)]
            if choice := self.choice(policy.name, policy.architecture):
                inputs["choice"] = choice
        models = len(self.settings.roles.modalities) or 1
        if shard and policy.method.per_client:
            models = shard.stop - shard.start
        return self.builder.add_on_engine(
            stage,
            f"{candidate}, {shard}" if shard else str(candidate),
            "training:compile_shard" if shard else "training:compile_shared",
            {
                "architecture": self.architectures[policy.architecture],
                "grid": self.grids[policy.name, policy.architecture],
                "seed": candidate.seed,
                "teacher": candidate.teacher,
                "shard": shard and asdict(shard),
            },
            inputs,
            after=after,
            compilations=models * len(steps),
            member_steps=models * sum(steps),
            tags={"policy": policy.name, "architecture": policy.architecture},
        )

    def _granted(self, candidate: Candidate) -> dict[str, str]:
        """A task's inputs follow from its method's needs, so it depends on nothing else."""
        method, seed, inputs = self._policy(candidate).method, candidate.seed, {}
        if Need.HANDOFF in method.needs:
            inputs["handoff"] = self.builder.handoff(seed)
        if method.needs & {Need.BANK, Need.FIT_RESPONSES}:
            inputs["bank"] = self.builder.bank(seed)
        if Need.PUBLIC_LABELS in method.needs:
            inputs["anchors"] = self.builder.anchors
        if method.starts_from:
            starts = self.of(self.policies[method.starts_from, candidate.architecture], seed)
            start = next((each for each in starts if each.teacher == candidate.teacher), starts[0])
            inputs["start"] = self.shared(start)
        for point in self._policy(candidate).grid:
            if stage := point.value.source_stage:
                name = source_input(stage.model_dump(mode="json"))
                inputs[name] = self._source(stage, candidate, inputs.get("start"))
        return inputs

    def _source(self, stage: SourceStage, candidate: Candidate, start: str | None) -> str:
        """Its key holds nothing of the method, so policies with equal stages share the task."""
        builder, seed = self.builder, candidate.seed
        settings = {"stage": stage_part(stage).to_json(), "seed": seed}
        inputs, architecture = {"handoff": builder.handoff(seed)}, builder.study.teacher.value
        if stage.fixed_architecture:
            architecture = builder.study.architectures[candidate.architecture].value
            settings["architecture"] = self.architectures[candidate.architecture]
            inputs |= {"start": start} if start else {}
        else:
            inputs["bank"] = builder.bank(seed)
        for role in (Role.SOURCE, Role.PUBLIC):
            inputs |= builder.features(architecture, role)
        steps = stage.planned_steps() * (len(self.settings.roles.modalities) or 1)
        function = "source:run_stage"
        return builder.add_on_engine(
            "source", str(candidate), function, settings, inputs, member_steps=steps
        )

    def _features(
        self, candidate: Candidate, shard: Shard | None, after: tuple[str, ...] = ()
    ) -> dict[str, str]:
        """Of a shard's rows, or of the anchors."""
        architecture = self.builder.study.architectures[candidate.architecture].value
        if shard is None:
            return self.builder.features(architecture, Role.PUBLIC)
        return self.builder.features(
            architecture, shard.role, range(shard.start, shard.stop), after
        )

    def _policy(self, candidate: Candidate) -> Policy:
        return self.policies[candidate.policy, candidate.architecture]

    def _shards(self, role: Role) -> list[Shard]:
        clients, size = self.settings.roles.count(role), self.builder.training_shard_size
        return [Shard(role, start, min(start + size, clients)) for start in range(0, clients, size)]

    def _whole(self, role: Role) -> Shard:
        """A model that all clients share serves a whole role in one task."""
        return Shard(role, 0, self.settings.roles.count(role))
