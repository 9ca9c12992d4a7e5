"""Find the part of a recording that a manifest's row names."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

UNITS = "s", "ms", "samples"

_UNIT = r"s|secs?|seconds?|ms|msecs?|millis|milliseconds?|samples?|frames?"
_COLUMN = re.compile(
    r"(?:seg|segment|clip|audio|utt|utterance|speech)?(?:t|time)?(?P<before>sample|frame)?"
    r"(?:(?P<start>offset|start|begin|beginning|onset|from|xmin|tmin)"
    r"|(?P<end>end|stop|finish|to|xmax|tmax)"
    r"|(?P<duration>duration|dur)"
    r"|(?P<length>length|len|num|n))"
    rf"(?:time|timestamp|offset)?(?:in)?(?P<after>{_UNIT})?"
)
_NUMBER = re.compile(rf"(?P<number>[-+]?[\d.,]+(?:e[-+]?\d+)?)\s*(?P<unit>{_UNIT})?")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)")
_MISSING = "", "nan", "na", "n/a", "none", "null", "-"
_WHOLE_FILES = "pass --whole-files if the columns are not about this file"


class Time(NamedTuple):
    column: str
    value: float
    unit: str | None  # None if neither the column nor the cell gives one

    def seconds(self, rate: int, unit: str) -> float:
        return self.value / {"s": 1, "ms": 1000, "samples": rate}[self.unit or unit]


class Segment(NamedTuple):
    """What a row says about its times. With nothing, it is the whole recording."""

    starts: tuple[Time, ...] = ()
    ends: tuple[Time, ...] = ()
    durations: tuple[Time, ...] = ()

    def locate(self, seconds: float, rate: int) -> tuple[float, float | None]:
        """The start and the end in seconds, in a recording of this length. None is its end.

        Raises ValueError if the row's times disagree or lie outside the recording.
        """
        start, end = self._bounds(seconds, rate)
        if end is not None and end <= start:
            raise ValueError(f"its segment from {start:g} s to {end:g} s is empty")
        # Times are rounded. And a duration alone often describes the file, in whatever unit.
        slack = min(0.5, ((end or start) - start) / 10) if start or self.ends else math.inf
        if (start and start >= seconds) or (end or 0) > seconds + slack:
            to = "" if end is None else f" to {end:g} s"
            raise ValueError(
                f"its segment from {start:g} s{to} is not within the audio's {seconds:g} s; "
                f"see --time-unit, or {_WHOLE_FILES}"
            )
        return start, None if end is None or end > seconds - 0.01 else end

    def _bounds(self, seconds: float, rate: int) -> tuple[float, float | None]:
        durations = [time.seconds(rate, "s") for time in self.durations]
        if self.ends and _agree([seconds, *durations]):
            durations = []  # it may be the file's
        # A duration tells the unit of the others: SpeechBrain's start and stop count samples.
        for unit in UNITS if self.ends and self.durations else UNITS[:1]:
            starts = [time.seconds(rate, unit) for time in self.starts] or [0.0]
            ends = [time.seconds(rate, unit) for time in self.ends]
            ends += [starts[0] + duration for duration in durations]
            if _agree(starts) and _agree(ends):
                return starts[0], ends[0] if ends else None
        times = ", ".join(f"{time.column} {time.value:g}" for times in self for time in times)
        raise ValueError(f"its times disagree ({times}); remove a column, or {_WHOLE_FILES}")


def _agree(times: list[float]) -> bool:
    return not times or max(times) - min(times) < 0.02


def read_segment(cells: Iterable[tuple[str, object]], unit: str | None, comma: bool) -> Segment:
    """From each column's name and the row's value there. Raises ValueError for a bad time.

    `unit` is for the columns that name none. `comma` says that a comma is a decimal point.
    """
    named = [(re.sub(r"[\W_]", "", name).casefold(), name, value) for name, value in cells]
    has_onset = any("onset" in key for key, _, _ in named)  # then the offset is the end
    times: dict[str, list[Time]] = {"start": [], "end": [], "duration": [], "length": []}
    start_column = None
    for key, name, value in named:
        if not (match := _COLUMN.fullmatch(key)):
            continue
        role = next(role for role in times if match[role])
        start_column = name if role == "start" else start_column
        counts_something_else = match[role] in ("num", "n") and not match["after"]
        if counts_something_else or str(value).strip().casefold() in _MISSING:
            continue
        column_unit = _unit(match["after"] or match["before"]) or unit
        try:
            time = _time(name.strip(), str(value).strip(), column_unit, comma)
        except ValueError:
            if key in ("from", "to") or role == "length":  # these may mean something else
                continue
            raise
        role = "end" if has_onset and match[role] == "offset" else role
        if time.value >= 0:
            times[role].append(time)
        elif (role, time.value) not in (("end", -1), ("length", -1)):  # Kaldi's "to the end"
            raise ValueError(f"its {time.column} is negative: {value}")
    starts, ends, durations, lengths = map(tuple, times.values())
    if start_column and ends and not starts:
        raise ValueError(f"it has no value for {start_column}, though it has an end")
    # A length alone may count words.
    return Segment(starts, ends, durations or (lengths if starts and not ends else ()))


def _unit(word: str | None) -> str | None:
    if not word:
        return None
    return "samples" if word.startswith(("sa", "f")) else "ms" if word[0] == "m" else "s"


def _time(column: str, text: str, unit: str | None, comma: bool) -> Time:
    if match := _CLOCK.fullmatch(text):
        hours, minutes, seconds = (float(x.replace(",", ".")) for x in match.groups("0"))
        return Time(column, 3600 * hours + 60 * minutes + seconds, "s")
    if match := _NUMBER.fullmatch(text.casefold()):
        number = match["number"]
        unit = _unit(match["unit"]) or unit
        if grouped := re.fullmatch(r"([1-9]\d{0,2})([.,])(\d{3})", number):
            left, mark, right = grouped.groups()
            if unit in ("ms", "samples") or (mark == "," and not comma):
                choices = f"{left}{right} or {left}.{right}0"
                raise ValueError(f"its {column} {text!r} is ambiguous; write {choices}")
        if re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?", number):
            return Time(column, float(number.replace(",", ".")), unit)
    raise ValueError(
        f"its {column} {text!r} is not a time such as 62.5 or 1:02.5; correct it, or {_WHOLE_FILES}"
    )
