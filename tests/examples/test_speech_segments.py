import pytest
from speech_segments import read_segment


def locate(row, unit=None):
    """In 100 seconds at 8 kHz."""
    return read_segment(row.items(), unit, comma=False).locate(100, 8000)


@pytest.mark.parametrize(
    "row",
    [
        {"offset": 62.5, "duration": 2},
        {"Start Time": " 62,5", "End Time": "64.5 s", "duration": "2.00"},
        {"segment_start": "1:02.5", "segment_end": "00:01:04,500"},
        {"onset": 62.5, "offset": 64.5},
        {"from": 62.5, "to": 64.5},
        {"start": 62.5, "length": 2},
        {"start": 62.5, "end": 64.5, "length": 17},
        {"start": 62.5, "end": 64.5, "duration": 100},
        {"offset_ms": 62500, "duration[ms]": "2e3"},
        {"start": 62500, "end": 64500, "duration": 2},
        {"start": 500000, "stop": 516000, "duration": 2},
        {"frame_offset": 500000, "num_frames": 16000},
        {"start": 62.5, "start_sample": 500000, "end_offset": 64.5},
    ],
    ids=str,
)
def test_a_segment_may_be_written_in_many_ways(row):
    assert locate(row) == (62.5, 64.5)


@pytest.mark.parametrize(
    ("row", "bounds"),
    [
        ({"duration": 2}, (0, 2)),
        ({"end": 2}, (0, 2)),
        ({"offset": 2}, (2, None)),
        ({"start": 2, "end": -1}, (2, None)),
        ({"start": 90, "end": 100.3}, (90, None)),
        ({"offset": 0, "duration": 99.996}, (0, None)),
        ({"duration": 100000}, (0, None)),
        ({"offset": None, "duration": float("nan"), "end": ""}, (0, None)),
        ({"length": 7, "n": 3, "from": "Ann", "to": "Bo", "gender": "f", "starts": ""}, (0, None)),
    ],
    ids=str,
)
def test_a_missing_or_rounded_bound_is_that_of_the_file(row, bounds):
    assert locate(row) == bounds


def test_a_given_unit_is_for_the_columns_that_name_none():
    assert locate({"start": 1500, "end_s": 2}, "ms") == (1.5, 2)
    assert locate({"offset": 8000, "duration": 4000}, "samples") == (1, 1.5)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"offset": "soon"}, "its offset 'soon' is not a time"),
        ({"offset": True}, "is not a time"),
        ({"offset": [1, 2]}, "is not a time"),
        ({"duration": float("inf")}, "is not a time"),
        ({"start": "1.234.5"}, "is not a time"),
        ({"start": "1,500"}, "ambiguous; write 1500 or 1.5000"),
        ({"start_ms": "1.500"}, "ambiguous"),
        ({"start": "", "end": 2}, "no value for start"),
        ({"offset": -2}, "its offset is negative"),
        ({"start": 3, "end": 2}, "from 3 s to 2 s is empty"),
        ({"offset": 3, "duration": 0}, "is empty"),
        ({"offset": 100}, "not within the audio's 100 s"),
        ({"offset": 99, "duration": 2}, "not within"),
        ({"start": 0, "end": 16000}, "not within .* --time-unit"),
        ({"start": 1, "end": 2, "duration": 5}, r"disagree \(start 1, end 2, duration 5\)"),
        ({"offset": 1, "start": 2}, "disagree"),
    ],
    ids=str,
)
def test_bad_times_are_refused(row, message):
    with pytest.raises(ValueError, match=message):
        locate(row)
