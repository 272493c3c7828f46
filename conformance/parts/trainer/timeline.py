"""A case's operations, laid out in time: which step comes when, and on how many ranks."""

from dataclasses import dataclass, field

from .cases import Job, Overflow, Resume, Save, Steps, Surge


@dataclass(frozen=True)
class PlannedStep:
    """One call of `trainer.step`. `number` counts from 1 through all stages, and `op` is the operation it is from."""

    number: int
    ranks: int
    op: Steps | Surge | Overflow


@dataclass
class Stage:
    """What one trainer does between two restarts. `resume` starts it, unless it is the first."""

    ranks: int
    resume: Resume | None = None
    steps_before: int = 0
    events: list[PlannedStep | Save] = field(default_factory=list)

    @property
    def steps(self) -> list[PlannedStep]:
        return [event for event in self.events if isinstance(event, PlannedStep)]

    @property
    def order(self) -> str:
        """In which its model declares the parameters. Empty for the usual one."""
        return self.resume.order if self.resume else ""

    @property
    def damage(self) -> str:
        """What is done to the checkpoint that it loads, if anything."""
        return self.resume.damage if self.resume else ""


def stages(case: Job, ranks: int) -> list[Stage]:
    """Each but the last ends in a save."""
    found = [Stage(ranks)]
    steps_done = 0
    for op in case.ops:
        stage = found[-1]
        if isinstance(op, Steps | Surge | Overflow):
            times = op.times if isinstance(op, Steps) else 1
            for _ in range(times):
                steps_done += 1
                stage.events.append(PlannedStep(steps_done, stage.ranks, op))
        elif isinstance(op, Save):
            stage.events.append(Save())
        elif isinstance(op, Resume):
            stage.events.append(Save())
            found.append(Stage(op.ranks or stage.ranks, op, steps_done))
    return found


def all_steps(timeline: list[Stage]) -> list[PlannedStep]:
    steps = []
    for stage in timeline:
        steps += stage.steps
    return steps


def steps_before_each_save(timeline: list[Stage]) -> list[int]:
    counts = []
    steps_done = 0
    for stage in timeline:
        for event in stage.events:
            if isinstance(event, PlannedStep):
                steps_done = event.number
            else:
                counts.append(steps_done)
    return counts
