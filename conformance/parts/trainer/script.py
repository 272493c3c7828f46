"""A case's operations, laid out in time: which step comes when, and on how many ranks."""

from dataclasses import dataclass, field

from .cases import Job, Overflow, Resume, Save, Steps, Surge


@dataclass(frozen=True)
class Moment:
    """One step."""

    number: int
    ranks: int
    op: Steps | Surge | Overflow


@dataclass
class Stage:
    """What one trainer does in its life. `resume` starts it, unless it is the first. `done` steps came before."""

    ranks: int
    resume: Resume | None = None
    done: int = 0
    events: list[Moment | Save] = field(default_factory=list)

    @property
    def moments(self) -> list[Moment]:
        return [event for event in self.events if isinstance(event, Moment)]


def stages(case: Job, ranks: int) -> list[Stage]:
    """Each but the last ends in a save."""
    found, done = [Stage(ranks)], 0
    for op in case.ops:
        if isinstance(op, Save | Resume):
            found[-1].events.append(Save())
        elif isinstance(op, Steps | Surge | Overflow):
            for _ in range(op.times if isinstance(op, Steps) else 1):
                done += 1
                found[-1].events.append(Moment(done, found[-1].ranks, op))
        if isinstance(op, Resume):
            found.append(Stage(op.ranks or found[-1].ranks, op, done))
    return found


def saves(script: list[Stage]) -> list[int]:
    """The number of steps before each save."""
    found, done = [], 0
    for event in (event for stage in script for event in stage.events):
        done = event.number if isinstance(event, Moment) else done
        found += [done] if isinstance(event, Save) else []
    return found
