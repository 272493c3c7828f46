"""What a record keeps of a tensor: a digest for exact comparisons, and a sketch of fixed size for the others.

The sketch is a linear map of the values that keeps distances to within about a tenth. So the sketch of a sharded tensor
is the sum of those of its shards, and no rank has to communicate for it. Importing this needs no torch.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy

SKETCH_SIZE = 256  # a tensor with no more values than this is its own sketch
_PARALLEL = 0.05  # the share of a tensor that may remain beside a multiple of another


@dataclass(frozen=True, slots=True, eq=False)
class Summary:
    """Of a DTensor, `shape` is that of the whole, `shard` tells this rank's part from others, and the rest is local."""

    shape: tuple[int, ...]
    dtype: str
    digest: bytes
    sketch: numpy.ndarray  # in float64, with zeros for what is not finite
    infinities: int = 0
    nans: int = 0
    shard: tuple[int, ...] = ()

    @property
    def norm(self) -> float:
        return math.sqrt(self.sketch @ self.sketch)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    def scaled(self, factor: float) -> "Summary":
        if factor == 1:
            return self
        return replace(self, sketch=self.sketch * factor, digest=self.digest + repr(factor).encode())


Summaries = dict[str, Summary]


def identical(one: Summary, other: Summary) -> bool:
    return one.digest == other.digest and one.shape == other.shape and one.dtype == other.dtype


def distance(one: Summary, other: Summary) -> float:
    if one.shape != other.shape or (one.infinities, one.nans) != (other.infinities, other.nans):
        return math.inf
    difference = one.sketch - other.sketch
    return math.sqrt(difference @ difference)


def factor(found: numpy.ndarray, expected: numpy.ndarray) -> float | None:
    """How many times `expected` the sketch `found` is, or None if it points another way."""
    square = expected @ expected
    if square == 0 or found.shape != expected.shape:
        return None
    multiple = float(found @ expected / square)
    if numpy.linalg.norm(found - multiple * expected) > _PARALLEL * numpy.linalg.norm(found):
        return None
    return multiple


def joined(by_rank: Iterable[Summary]) -> Summary:
    """The whole tensor. Of several copies, the first counts."""
    first, *others = by_rank
    whole, seen = first, {first.shard}
    for part in others:
        if part.shard in seen or part.shape != first.shape or not (part.shard and first.shard):
            continue
        seen.add(part.shard)
        whole = Summary(
            first.shape,
            first.dtype,
            whole.digest + part.digest,
            whole.sketch + part.sketch,
            whole.infinities + part.infinities,
            whole.nans + part.nans,
            first.shard,
        )
    return whole


def describe_difference(what: str, found: Summary, expected: Summary) -> str:
    """With the element that differs most, if the sketch holds the elements themselves."""
    if found.shape != expected.shape:
        return f"{what} has shape {list(found.shape)}, not {list(expected.shape)}"
    if found.nans + found.infinities != expected.nans + expected.infinities:
        counts = (
            f"{found.nans + found.infinities} values that are not finite, not {expected.nans + expected.infinities}"
        )
        return f"{what} has {counts}"
    error = numpy.abs(found.sketch - expected.sketch)
    if not error.any():
        if found.dtype != expected.dtype:
            return f"{what} is {found.dtype}, not {expected.dtype}"
        return f"{what} differs in its last bits"
    if found.size == len(error):
        position = int(error.argmax())
        if found.shape:
            what += f" at {[int(at) for at in numpy.unravel_index(position, found.shape)]}"
        return f"{what}: expected {expected.sketch[position]:.9g}, got {found.sketch[position]:.9g}"
    if expected.norm == 0:
        return f"{what} has a norm of about {found.norm:.2g}, and should be zero"
    share = distance(found, expected) / expected.norm
    if share >= 0.99:
        return f"{what} is off by about {share:.2g} times its norm"
    return f"{what} is off by about {100 * share:.2g}% of its norm"
