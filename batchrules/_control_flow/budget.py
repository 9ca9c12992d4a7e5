"""Decides when to stop splitting a batch, and loop.

It counts ops and elements and reads no clock, so a call runs the same way each time. Costs are in
units of one small op outside any transform. benchmarks/control_flow.py set the numbers.
"""

from batchrules._core.attempt import Record

_BATCHED_OP = 3
_ELEMENTS_PER_UNIT = 4000
_FREE_SPLITS = 2  # padded batches need one or two
_ALLOWED_LOSS = 0.1  # as a share of the whole loop's cost


def tiny_group(size: int) -> int:
    """The largest part of a split batch that is looped without a try."""
    return max(1, min(_BATCHED_OP, size // 8))


class Budget:
    def __init__(self, size: int) -> None:
        self._size = size
        self._abandoned = 0
        self._loss = 0.0  # against a loop over the examples done so far
        self._example: float | None = None  # the cost of one in a loop

    @property
    def needs_an_example(self) -> bool:
        """Whether one example must be measured before `is_spent` can tell."""
        return self._example is None and not self._is_free

    @property
    def _is_free(self) -> bool:
        return self._abandoned <= _FREE_SPLITS

    @property
    def is_spent(self) -> bool:
        if self._is_free or self._example is None:
            return False
        return self._loss > _ALLOWED_LOSS * self._size * self._example

    def abandoned(self, record: Record) -> None:
        self._abandoned += 1
        self._loss += _batched_cost(record)

    def completed(self, record: Record) -> None:
        self.looped(record, max(record.batch_size, 1))
        self._loss += _batched_cost(record) - record.batch_size * (self._example or 0)

    def looped(self, record: Record, examples: int = 1) -> None:
        self._example = record.ops + record.elements / (_ELEMENTS_PER_UNIT * examples)


def _batched_cost(record: Record) -> float:
    return float(_BATCHED_OP * record.ops + record.elements / _ELEMENTS_PER_UNIT)
