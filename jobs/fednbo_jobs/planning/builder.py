"""Adding tasks to a plan, and the tasks that lead from the data to the handoff."""

from functools import cache
from typing import Any

from fednbo.data.roles import Role
from fednbo.evaluation.clients import BASE
from fednbo.federation.bank import teacher_names
from fednbo.models.base import Architecture
from fednbo_jobs.graph import Plan, Task
from fednbo_jobs.sources import Source, cache_folder
from fednbo_jobs.study.load import Study
from fednbo_jobs.study.parts import encoder_part

TASKS = "fednbo_jobs.tasks"
TYPICAL_SOURCE_CLIENTS = 100  # a size hint, where only the data can tell
ANCHOR_SHARD = 1024  # rows that one task encodes
GPU_SHARD_FACTOR = 6  # times the default `shard_size`: a GPU needs hundreds of members in a pack

Values = dict[str, Any]


class Builder:
    """A method adds a task, and all that it needs, and returns the task's key.

    The conditions of a study add to the same `tasks`, so whatever they have in common runs once.
    With `half`, the bank is that model of a membership audit.
    """

    def __init__(
        self,
        study: Study,
        source: Source,
        has_gpu: bool,
        condition: str = BASE,
        tasks: dict[str, Task] | None = None,
        half: int | None = None,
    ) -> None:
        self.study, self.settings, self.condition = study, study.settings, condition
        self._source, self._half = source, {} if half is None else {"half": half}
        self.tasks = {} if tasks is None else tasks
        engine = study.settings.engine
        self.on_gpu = engine.device == "cuda" or (has_gpu and engine.device == "auto")
        self.engine = engine.model_dump() | {"device": "cuda" if self.on_gpu else "cpu"}
        self.engine["cuda_graph"] = engine.cuda_graph and self.on_gpu  # or it would change keys
        if engine.precision == "auto":
            self.engine["precision"] = "mixed" if self.on_gpu else "float32"
        is_enlarged = self.on_gpu and "shard_size" not in self.settings.model_fields_set
        # A multiple of `settings.shard_size`, by which `features` divides the clients.
        self.training_shard_size = self.settings.shard_size * (
            GPU_SHARD_FACTOR if is_enlarged else 1
        )
        self.teachers = teacher_names(study.settings.federation.clusters)
        self.bank, self.handoff = cache(self._bank), cache(self._handoff)

        data = self._prepare(source)
        rules = study.settings.model_dump(include={"roles", "splits"})
        roles = self.add("roles", "roles", "data:assign_roles", rules, {"data": data})
        self.population = {"data": data, "roles": roles}
        spec = study.settings.anchors.model_dump(include={"count", "validation"})
        spec |= {"by_rank": True} if study.settings.federation.privacy else {}
        self.public = self.add("anchors", "anchors", "data:pick_anchors", spec, self.population)
        self.anchors = self._narrowed() if study.settings.anchors.keep else self.public

    def on_half(self, half: int) -> "Builder":
        condition = f"{self.condition}:half={half}"
        return Builder(self.study, self._source, self.on_gpu, condition, self.tasks, half)

    def add(
        self, stage: str, label: str, function: str, settings: Values, inputs: Values, **more: Any
    ) -> str:
        tags = {"condition": self.condition, **more.pop("tags", {})}
        task = Task(stage, label, f"{TASKS}.{function}", settings, inputs, tags=tags, **more)
        return self.tasks.setdefault(task.key, task).key

    def add_on_engine(
        self, stage: str, label: str, function: str, settings: Values, inputs: Values, **more: Any
    ) -> str:
        """A task that runs models, on the population and on `inputs`."""
        settings, inputs = settings | {"engine": self.engine}, self.population | inputs
        return self.add(stage, label, function, settings, inputs, uses_gpu=self.on_gpu, **more)

    def features(
        self,
        architecture: Architecture,
        role: Role,
        clients: range | None = None,
        after: tuple[str, ...] = (),
    ) -> dict[str, str]:
        """The inputs that cache its encoder's results for these clients, or for the anchors."""
        if not architecture.encoder:
            return {}
        encoder, inputs = encoder_part(architecture.encoder), {}
        count, size = self.settings.roles.count(role), self.settings.shard_size
        if role == Role.PUBLIC:
            count, size, inputs = (
                self.settings.anchors.count,
                ANCHOR_SHARD,
                {"anchors": self.public},
            )
        shards = [(start, start + size) for start in range(0, count, size)]
        keys = [
            self.add_on_engine(
                "features",
                f"{type(encoder.value).__name__}, {role}, part {part}",
                "features:encode_rows",
                {
                    "encoder": encoder.to_json(),
                    "shard": {"role": role, "start": start, "stop": stop},
                },
                inputs,
                after=after,
                in_cache=True,
                version=2 if self.on_gpu else 1,  # version 1 never stores bfloat16
            )
            # Only the data can tell how many source clients "all that are left" means.
            for part, (start, stop) in enumerate([*shards] or [(0, None)], 1)
            if clients is None or start in clients
        ]
        return {f"features/{key}": key for key in keys}

    def plan(self) -> Plan:
        study, threads = self.settings.model_dump(mode="json"), self.settings.threads
        return Plan(self.tasks, study, str(cache_folder()), threads, self.study.import_paths)

    def _prepare(self, source: Source) -> str:
        reader = self.study.reader
        settings = {"reader": reader.to_json(), "files": source.digest()}
        paths = {"downloaded" if source.downloaded else "given": str(source.path)}
        return self.add(
            "prepare", reader.name, "data:prepare", settings, {}, paths=paths, in_cache=True
        )

    def _narrowed(self) -> str:
        teacher = self.study.teacher
        settings = self.settings.anchors.model_dump(include={"keep", "restrict", "draw", "choice"})
        inputs = self.population | {"anchors": self.public}
        inputs |= self.features(teacher.value, Role.PUBLIC)
        settings["teacher"] = teacher.to_json()
        return self.add("anchors", self.condition, "narrowing:narrow_anchors", settings, inputs)

    def _bank(self, seed: int) -> str:
        federation, teacher = self.settings.federation, self.study.teacher.to_json()
        clients = (
            federation.clients_per_round or self.settings.roles.source or TYPICAL_SOURCE_CLIENTS
        )
        local_steps = federation.local_steps if federation.algorithm == "fedavg" else 1
        return self.add_on_engine(
            "bank",
            f"bank, seed {seed}",
            "bank:train_bank",
            {"teacher": teacher, "federation": federation.model_dump(), "seed": seed} | self._half,
            self.features(self.study.teacher.value, Role.SOURCE, after=(self.anchors,)),
            after=(self.anchors,),  # too few anchors should be noticed before the long wait
            member_steps=federation.rounds * clients * local_steps,
        )

    def _handoff(self, seed: int) -> str:
        inputs = {"bank": self.bank(seed), "anchors": self.anchors}
        inputs |= self.features(self.study.teacher.value, Role.PUBLIC)
        how = self.settings.anchors.model_dump(include={"blur", "encoding"}, exclude_defaults=True)
        return self.add_on_engine(
            "handoff", f"handoff, seed {seed}", "bank:answer_anchors", how, inputs
        )
