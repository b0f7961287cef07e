"""Numbers, sizes and durations, as people and templates write them."""

from contextlib import suppress
from datetime import timedelta

import pendulum
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider.job.errors import InvalidJob
from airflow_provider.job.values import parse_bool, parse_count, parse_duration, parse_size

GB = 1024**3
durations = st.integers(1, 300 * 86400).map(lambda seconds: timedelta(seconds=seconds))
near_misses = st.text("0123456789:-., dhmswgkibPTDHMSWY") | st.text()


@pytest.mark.parametrize(
    ("value", "minutes"),
    [
        ("4h", 240),
        (" 4 Hours\r\n", 240),
        ("1h30m", 90),
        ("1 hour, 30 minutes", 90),
        (".5h", 30),
        (90, 90),
        ("90", 90),
        ("90:30", 90.5),
        ("4:00:00", 240),
        ("1-12", 2160),
        ("1-12:30", 2190),
        ("1-12:30:30", 2190.5),
        ("PT4H", 240),
        ("p1dt30m", 1470),
        ("P1W", 10080),
        (pendulum.duration(weeks=1, hours=1), 10140),
        (pendulum.datetime(2026, 1, 2) - pendulum.datetime(2026, 1, 1), 1440),
    ],
)
def test_durations(value, minutes):
    assert parse_duration("time_limit", value) == timedelta(minutes=minutes)


@pytest.mark.parametrize(
    "value",
    [
        *("soon", "4h30", "1,5h", "-1h", "0", "0:00", "4 fortnights", "1-2:3:4:5", "nan", "1e3", "٤h"),
        *("P", "PT", "P1H", "PT4294967297S", "P999999999Y", "0.00000001s", "9999w", True, timedelta(-1)),
    ],
)
def test_unreadable_durations(value):
    with pytest.raises(InvalidJob, match=r"time_limit must be a duration.*'4h'"):
        parse_duration("time_limit", value)


@given(durations)
def test_every_printed_form_of_a_duration_reads_back(duration):
    hours, minutes, seconds = duration.seconds // 3600, duration.seconds // 60 % 60, duration.seconds % 60
    forms = [
        str(duration),
        str(pendulum.duration(seconds=duration.total_seconds())),
        f"{duration.days}-{hours:02}:{minutes:02}:{seconds:02}",
        f"{duration.days}d{hours}h{minutes}m{seconds}s",
        f"P{duration.days}DT{hours}H{minutes}M{seconds}S",
    ]

    assert [parse_duration("t", form) for form in forms] == [duration] * len(forms)


@pytest.mark.parametrize(
    ("value", "size"),
    [("64G", 64 * GB), ("64 gb", 64 * GB), ("64Gi", 64 * GB), ("1.5T", 1536 * GB), (2048, 2 * GB), ("0", 0)],
)
def test_sizes(value, size):
    assert parse_size("memory", value) == size


@given(st.integers(0, 10**6), st.sampled_from("KMGTkmgt"), st.sampled_from(["", "B", "iB", "i"]))
def test_size_units_are_binary(number, unit, suffix):
    assert parse_size("memory", f"{number}{unit}{suffix}") == number << 10 * ("kmgt".index(unit.lower()) + 1)


@settings(max_examples=300)
@given(near_misses | near_misses.map("P{}".format))
def test_any_text_gives_a_usable_value_or_our_own_error(text):
    with suppress(InvalidJob):
        assert parse_duration("t", text) > timedelta(0)
    with suppress(InvalidJob):
        assert parse_size("s", text) >= 0
    with suppress(InvalidJob):
        assert parse_count("n", text) >= 1


def test_counts_and_booleans_from_templates():
    assert [parse_count("nodes", value) for value in (2, "2", " 2\n", 2.0, "2.0", "02")] == [2] * 6
    assert [parse_bool("b", value) for value in (True, "TRUE", " yes\n", "Off", 0)] == [1, 1, 1, 0, 0]
