"""Decides when to stop splitting a batch, and loop.

It counts ops and elements and reads no clock, so a call runs the same way each time. Costs are in
units of one small op outside any transform. benchmarks/control_flow.py set the numbers.
"""

from batchrules._core.watch import Record

_BATCHED_OP = 3  # This is the cost of a small op under vmap.
_ELEMENTS_PER_UNIT = 4000
_FREE_SPLITS = 2  # A padded batch needs one or two.
_ALLOWED_LOSS = 0.1  # Splitting may waste this share of the whole loop's cost.


def tiny_group(size: int) -> int:
    """Returns the size up to which a part of a split chunk goes to the loop without an attempt."""
    return max(1, min(_BATCHED_OP, size // 8))


class Budget:
    """Compares what a call's attempts have cost with what a loop would have."""

    def __init__(self, size: int) -> None:
        self._size, self._abandoned = size, 0
        self._loss = 0.0  # This is negative while the attempts are ahead of the loop.
        self._example: float | None = None  # This is the cost of one example in a loop.

    @property
    def needs_an_example(self) -> bool:
        """Tells whether one example must be measured before `is_spent` can answer."""
        return self._abandoned > _FREE_SPLITS and self._example is None

    @property
    def is_spent(self) -> bool:
        if self._abandoned <= _FREE_SPLITS or self._example is None:
            return False
        return self._loss > _ALLOWED_LOSS * self._size * self._example

    def abandoned(self, record: Record) -> None:
        self._abandoned += 1
        self._loss += _batched_cost(record)

    def completed(self, record: Record) -> None:
        self._loss += _batched_cost(record) - record.batch_size * self.measure(record)

    def measure(self, record: Record) -> float:
        """Takes the cost of one example from a pass that ran to its end."""
        elements = record.elements / max(record.batch_size, 1)
        self._example = float(record.ops + elements / _ELEMENTS_PER_UNIT)
        return self._example


def _batched_cost(record: Record) -> float:
    return float(_BATCHED_OP * record.ops + record.elements / _ELEMENTS_PER_UNIT)
