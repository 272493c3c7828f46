"""What a trainer's record must satisfy. Each method raises `Mismatch` with the first step and tensor that do not."""

import itertools
from functools import cached_property

import torch

from conformance import causes
from conformance.clauses.subject import Subject
from conformance.compare import tolerance
from conformance.errors import Mismatch
from conformance.training.baseline import Course, Deviation, first_difference

from . import script
from .cases import Job, Overflow, Surge
from .driver import Record
from .judge import Judge
from .script import Stage


class Verdicts:
    def __init__(self, subject: Subject, case: Job, stages: list[Stage]) -> None:
        self.subject, self.case, self.stages = subject, case, stages
        moments = (moment for stage in stages for moment in stage.moments)
        self._moments = list(itertools.takewhile(lambda moment: not isinstance(moment.op, Surge), moments))

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self.subject, self.case, self._moments)

    def follows_judge(self, record: Record, judge: Judge | None = None) -> None:
        judge = judge or self._judge
        for rank, course in {0: record.course, **record.others}.items():
            course, where = self._judged_part(course, judge), f"on rank {rank}, " * bool(rank)
            moved = self._moved_at_rest(self._judged_part(record.course, judge) | course, judge)
            deviation = judge.baseline.deviation(course)
            if moved and (not deviation or moved.step <= deviation.step):
                raise self._mismatch(moved.step, f"{where}what must not move has moved: {moved}")
            if deviation:
                raise self._mismatch(deviation.step, f"{where}{deviation}", judge.baseline.errors(course))

    def ranks_agree(self, record: Record) -> None:
        for rank, course in record.others.items():
            for step, weights in course.items():
                if odd := weights.keys() ^ record.course[step].keys():
                    raise Mismatch(f"step {step}: only one of ranks 0 and {rank} lists {min(odd)}")
            if difference := first_difference(course, record.course):
                raise self._mismatch(difference.step, f"rank {rank} differs from rank 0: {difference}")

    def scale_falls(self, record: Record) -> None:
        """With `count`, a backward's factor also depends on the items, and tells nothing."""
        for stage in () if self.case.items else self.stages:
            for one, following in itertools.pairwise(stage.moments):
                before, after = record.factors.get(one.number), record.factors.get(following.number)
                if isinstance(one.op, Overflow) and before and after and after >= before:
                    raise Mismatch(
                        f"step {one.number} overflowed, and the loss scale did not fall: "
                        f"the loss was multiplied by {before:g}, and in the next step by {after:g}"
                    )

    def repeats(self, record: Record, unbroken: Record, words: str, after_load: bool) -> None:
        for step in sorted(record.factors.keys() & unbroken.factors.keys()):
            if (found := record.factors[step]) != (expected := unbroken.factors[step]):
                raise Mismatch(f"{words}: step {step}: the loss scale makes a factor of {found:g}, not {expected:g}")
        if after_load and self.stages[0].ranks > tolerance.MOST_RANKS_WITH_ONE_SUM:
            return  # the judge has had its say
        shared = {
            step: {name: value for name, value in weights.items() if name in unbroken.course[step]}
            for step, weights in record.course.items()
            if step in unbroken.course
        }
        if difference := first_difference(shared, unbroken.course):
            raise Mismatch(f"{words}: {difference}")

    def goes_on_from_a_save(self, before: Record, later: Record) -> None:
        """From the last one, or from the one before it."""
        try:
            self.follows_judge(before + later)
        except Mismatch as mismatch:
            *earlier, last = script.saves(self.stages)
            if not earlier:
                raise
            kept = [moment for moment in self._moments if not earlier[-1] < moment.number <= last]
            try:
                self.follows_judge(Record(before.course) + later, Judge(self.subject, self.case, kept))
            except Mismatch:
                raise mismatch from None

    def _judged_part(self, course: Course, judge: Judge) -> Course:
        expected = judge.baseline.course
        for step, weights in course.items():
            if lacking := next((names for names in judge.aliases if weights.keys().isdisjoint(names)), None):
                raise Mismatch(
                    f"step {step}: weights() lacks {' or '.join(lacking)}, and lists {list(weights)[:4]} ..."
                )
        return {
            step: {name: value for name, value in weights.items() if name in expected[step]}
            for step, weights in course.items()
            if step in expected
        }

    def _moved_at_rest(self, course: Course, judge: Judge) -> Deviation | None:
        values = judge.baseline.course[0]
        for step in sorted(course):
            resting = {name: course[step][name].to(torch.float32) for name in judge.resting[step] & course[step].keys()}
            if difference := first_difference({step: dict(sorted(resting.items()))}, {step: values}):
                return difference
            # A resumed trainer may list a tied weight under its other name.
            values = values | {
                alias: course[step][name].to(torch.float32)
                for names in judge.aliases
                for name in course[step].keys() & names
                for alias in names
            }
        return None

    def _mismatch(self, step: int, message: str, errors: list[tuple[float, float]] | None = None) -> Mismatch:
        resumes = [stage for stage in self.stages[1:] if stage.done < step]
        if not resumes:
            return Mismatch(message, errors)
        when = f"after a resume from step {resumes[-1].done} on {resumes[-1].ranks} rank(s)"
        return Mismatch(f"{when}, {message}", errors, cause=causes.LOST_VALUE)
