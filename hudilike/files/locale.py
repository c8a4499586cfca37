"""Reads numbers, dates and nulls as people write them, such as `1.234,5` and `31/01/2025 9:30 PM`.

Most values can mean only one thing. One that can mean two, such as `1,234` or `03/04/2025`, is
settled by an option, or else by the evidence of the whole file, so that the result does not depend
on where blocks are cut. If nothing settles it, it is refused.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from hudilike.batch import CastError, any_match, cast_array, join_text, refusing
from hudilike.compat import cached_property
from hudilike.files.text import from_text, without_null_words
from hudilike.read_options import DETECTED, ReadOptions
from hudilike.schema import is_number

Texts = Callable[[], Iterable[tuple[str, pa.Array]]]

# As a number, a postal code loses its zeros, and a phone number its plus sign.
_CODE = r"^(\+|-?0)\d"

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: str(number)
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, None)
}
_MOMENT_PARTS = r"(?s)^(?P<day>.*?)(?:(?:T|,? +)(?P<clock>\d\d?:\d\d(?::\d\d)?)(?P<rest>.*))?$"
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ")
_YEAR_FIRST = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)|(\d{4})\.(\d\d)\.(\d\d)|((?:19|20)\d\d)(\d\d)(\d\d)", re.ASCII
)
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)", re.ASCII)
_NAMED_MONTH = [
    re.compile(pattern + r",?[ -](?P<year>\d{4}|\d\d)", re.ASCII)
    for pattern in (
        r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[ -](?P<month>[a-z]+)\.?",
        r"(?P<month>[a-z]+)\.? (?P<day>\d\d?)(?:st|nd|rd|th)?",
    )
]
# The last four stand for "always" and "never". Text such as 11-30-5678 is a part number.
_LIKELY_YEAR = re.compile(r"1[5-9]|2[01]|0001|2999|3000|4712|9999")
_ORDERS = ("dmy", "mdy", "ymd")
_MERIDIEM = r"(?i)^(?P<fraction>[.,]\d+)?[ \x{a0}\x{202f}]?(?:(?P<half>[ap])\.?m\.?)?(?P<zone>.*)$"


class AmbiguousError(CastError):
    """Some value can be read in two ways, and nothing says which is meant."""


class _Evidence:
    """The decimal marks or date orders that each column's values prove.

    `judge` returns what some values prove, and whether they are all numbers or all dates. A column
    that proves nothing follows the columns whose values all are.
    """

    def __init__(self, file: "Locale", judge: Callable[[pa.Array], tuple[set[str], bool]]) -> None:
        self._own: dict[str, set[str]] = defaultdict(set)
        mixed = set()
        for name, text in file.texts():
            values = pc.unique(file.without_nulls(text))
            proven, is_pure = judge(without_null_words(values).drop_null())
            self._own[name.casefold()] |= proven
            if not is_pure:
                mixed.add(name.casefold())
        self._shared = set().union(*(self._own[name] for name in self._own.keys() - mixed))

    def of(self, column: str) -> set[str]:
        return self.own(column) or self._shared

    def own(self, column: str) -> set[str]:
        return self._own[column.casefold()]


class Locale:
    """How one file spells its values. `texts` reads all of it, and is called only if needed."""

    def __init__(
        self, options: ReadOptions = DETECTED, texts: Texts = tuple, *, has_semicolons: bool = False
    ) -> None:
        self.options = options
        # Semicolons separate cells in the countries where 1.234 is over a thousand.
        self.has_semicolons = has_semicolons
        self.texts = texts
        # For each column, the first value that looks like a code and was read as a number.
        self.codes: dict[str, str] = {}

    def of(self, column: str) -> "ColumnLocale":
        return ColumnLocale(self, column)

    def without_evidence(self) -> "Locale":
        """Return a locale that refuses the values that only the rest of a file could settle."""

        def refuse() -> NoReturn:
            raise AmbiguousError("can be read only with the rest of its file")

        return Locale(self.options, refuse)

    def without_nulls(self, text: pa.Array) -> pa.Array:
        if not self.options.null:
            return text
        return pc.if_else(pc.is_in(text, pa.array(self.options.null, text.type)), None, text)

    @cached_property
    def marks(self) -> _Evidence:
        return _Evidence(self, _decimal_marks)

    @cached_property
    def orders(self) -> _Evidence:
        return _Evidence(self, _date_orders)


@dataclass(frozen=True)
class ColumnLocale:
    """Reads one column's text as its file spells it."""

    file: Locale
    column: str

    def read(self, text: pa.Array, target: pa.DataType) -> pa.Array:
        text, values = self._plain_and_values(text, target)
        return from_text(text, target) if values is None else values

    def plain(self, text: pa.Array, target: pa.DataType) -> pa.Array:
        """Return the same values as text that needs no locale to be read."""
        return self._plain_and_values(text, target)[0]

    def _plain_and_values(self, text: pa.Array, target: pa.DataType) -> tuple[pa.Array, Any]:
        """Return the plain text, with its values if it was plain already, and otherwise None."""
        text = self.file.without_nulls(text)
        if not is_spelt_many_ways(target):
            return text, None
        text = without_null_words(text)
        self._find_code(text, target)
        if self.is_literal(text, target):
            with suppress(CastError):
                return text, cast_array(text, target)
        return self.respell(text, target), None

    def is_literal(self, text: pa.Array, target: pa.DataType) -> bool:
        """Return whether trimmed values that parse as they stand mean what they seem to."""
        decimal = self.file.options.decimal
        return not is_number(target) or decimal == "." or (not decimal and _has_plain_numbers(text))

    def respell(self, text: pa.Array, target: pa.DataType, *, guessing: bool = False) -> pa.Array:
        """Rewrite trimmed values plainly. When `guessing` a type, any possible reading will do."""
        options = self.file.options
        if not is_spelt_many_ways(target):
            return text
        if not (types.is_floating(target) or guessing):  # pandas writes NaN for a missing value.
            text = pc.if_else(pc.equal(pc.ascii_lower(text), "nan"), None, text)
        if is_number(target):
            decimal_for = partial(self._decimal, target, guessing)
            return _plain_numbers(text, options.decimal, decimal_for)
        if types.is_time(target):
            return _iso_times(text)
        text = _iso_moments(text, _any_day if guessing else self._day)
        if options.timezone and getattr(target, "tz", None):
            return _assume_zone(text, "UTC" if guessing else options.timezone)
        return text

    def _find_code(self, text: pa.Array, target: pa.DataType) -> None:
        if not is_number(target) or self.column in self.file.codes:
            return
        # Signs and zeros sort before 1, and comparing is far quicker than matching.
        suspects = text.filter(pc.less(text, "1"))
        if codes := suspects.filter(pc.match_substring_regex(suspects, _CODE)):
            self.file.codes[self.column] = codes[0].as_py()

    def _day(self, day: str) -> str:
        """Return the date that a day means, in the given order or the one that the file proves."""
        readings = _date_readings(day)
        if not readings:
            return day
        if given := self.file.options.date_order:
            if given not in readings:
                raise CastError(f"is not a date in the order {given}")
            return readings[given]
        if not re.search(r"\d{4}", day):
            raise AmbiguousError(
                "has a year of two digits; "
                "give --date-order dmy, mdy or ymd to read it as 1969 to 2068"
            )
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        # No country writes the month first with dots.
        orders = self.file.orders.of(self.column) or ({"dmy"} if "." in day else set())
        if len(orders) != 1:
            either = " or ".join(readings.values())
            raise AmbiguousError(f"may be {either}; say which with --date-order dmy or mdy")
        return readings[min(orders)]

    def _decimal(self, target: pa.DataType, guessing: bool, mark: str) -> str:
        """Return the decimal mark for an ambiguous value, such as `1,234`, that contains `mark`."""
        own, proven = self.file.marks.own(self.column), self.file.marks.of(self.column)
        usual = "," if self.file.has_semicolons else "."
        # Another column may hold lists such as 1,2 or versions such as 1.5, so it only confirms.
        if len(own) == 1 or proven == {usual}:
            return min(proven)
        # Among whole numbers, 1.000 is as likely to be a thousand.
        is_usual = usual == "." and proven != {","} and not types.is_integer(target)
        if guessing or (mark == "." and (is_usual or "." in own)):
            return mark
        raise AmbiguousError(
            "may have a fraction or be in the thousands; "
            "name the decimal mark with --decimal . or --decimal ,"
        )


def is_spelt_many_ways(type_: pa.DataType) -> bool:
    return is_number(type_) or (types.is_temporal(type_) and not types.is_duration(type_))


def _number_pattern(mark: str, other: str) -> str:
    """Return a pattern for numbers with this decimal mark, whose thousands `other` may separate."""
    groups = "|".join(rf"({between}\d{{3}})+" for between in (other, " ", "'"))
    lakhs = r"|[1-9]\d?(,\d\d)+,\d{3}" if other == "," else ""
    ungrouped = rf"(\d+({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?"
    return rf"^[+-]?({ungrouped}|([1-9]\d{{0,2}}({groups}){lakhs})({mark}\d*)?)$"


_NUMBER = {".": _number_pattern(r"\.", ","), ",": _number_pattern(",", r"\.")}
# In such a number, the mark may separate thousands or begin a fraction.
_AMBIGUOUS_NUMBER = {mark: rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$" for mark in ".,"}
_PLAIN_FRACTION = r"\.(\d{1,2}|\d{4,})$|^-?(0|\d{4,})\."
_IP_ADDRESS = r"^\d+(\.\d+){3}$"
_TYPOGRAPHIC = {
    "\u2212": "-",
    "\u2019": "'",
    **dict.fromkeys("\u00a0\u2009\u202f", " "),
    **{chr(ord(plain) + 0xFEE0): plain for plain in "0123456789.,-"},  # Full-width forms.
}
_SAMPLE_VALUES = 100


def _has_plain_numbers(text: pa.Array) -> bool:
    """Return whether a column that parses as it stands can mean nothing else."""
    return (
        b"." not in bytes(text.buffers()[2] or b"")
        or any_match(text[:_SAMPLE_VALUES], _PLAIN_FRACTION)
        or not any_match(text, _AMBIGUOUS_NUMBER["."])
    )


def _decimal_marks(text: pa.Array) -> tuple[set[str], bool]:
    """Return the decimal marks that some value proves, and whether all values are numbers."""
    signed = _normalize_signs(text)
    point, comma = (pc.match_substring_regex(signed, _NUMBER[mark]) for mark in ".,")
    only_comma = pc.and_not(comma, pc.or_(point, pc.match_substring_regex(signed, _IP_ADDRESS)))
    proofs = {".": pc.and_not(point, comma), ",": only_comma}
    marks = {mark for mark, proof in proofs.items() if proof.true_count}
    return marks, not pc.or_(point, comma).false_count


def _plain_numbers(
    text: pa.Array, given: str | None, decimal_for: Callable[[str], str]
) -> pa.Array:
    """Rewrite numbers such as `1.234,5` and `(12)` plainly, and leave other values as they are.

    For an ambiguous value such as `1,234`, `decimal_for` gets its mark and returns the decimal one.
    """
    signed = _normalize_signs(text)
    point, comma = (pc.match_substring_regex(signed, _NUMBER[mark]) for mark in ".,")
    has_comma = pc.and_not(comma, point)
    if given and (pc.and_not(point, comma) if given == "," else has_comma).true_count:
        raise CastError(f"is not a number with the decimal mark {given!r}")
    for mark, pattern in _AMBIGUOUS_NUMBER.items():
        either = pc.match_substring_regex(signed, pattern)
        if either.true_count and (given or decimal_for(mark)) == ",":
            has_comma = pc.or_(has_comma, either)
    by_comma = pc.replace_substring(pc.replace_substring_regex(signed, "[. ']", ""), ",", ".")
    by_point = pc.replace_substring_regex(signed, "[, ']", "")
    return pc.if_else(has_comma, by_comma, pc.if_else(point, by_point, text))


def _normalize_signs(text: pa.Array) -> pa.Array:
    """Move any minus to the front, and replace typographic signs by ASCII ones."""
    if pc.string_is_ascii(text).false_count:
        for sign, plain in _TYPOGRAPHIC.items():
            text = pc.replace_substring(text, sign, plain)
    if pc.or_(pc.ends_with(text, ")"), pc.ends_with(text, "-")).true_count:
        text = pc.replace_substring_regex(text, r"^(?:\((\d.*)\)|(\d.*)-)$", r"-\1\2")
    return text


def _date_orders(text: pa.Array) -> tuple[set[str], bool]:
    """Return the orders, such as `dmy`, that some value proves, and whether all are dates."""
    likely = text.filter(pc.match_substring_regex(text, r"^\d\d?[-/.]\d\d?[-/.]\d{4}\b"))
    days = pc.unique(pc.extract_regex(likely, _MOMENT_PARTS).field("day")).to_pylist()
    readings = list(map(_date_readings, days))
    orders = {order for found in readings if len(found) == 1 for order in found}
    return orders, len(likely) == len(text) and all(readings)


def _iso_moments(text: pa.Array, iso_day: Callable[[str], str]) -> pa.Array:
    """Rewrite dates and timestamps in ISO 8601, and leave other values as they are.

    `iso_day` is called once for each distinct day, of which a column has few.
    """
    day, clock, rest = pc.extract_regex(text, _MOMENT_PARTS).flatten()
    days = _map_distinct(day, iso_day)
    joined = join_text(days, "T", _iso_clocks(clock, rest))
    return pc.if_else(pc.equal(clock, ""), days, joined)


def _iso_times(text: pa.Array) -> pa.Array:
    parts = pc.extract_regex(text, r"^(?P<clock>\d\d?:\d\d(?::\d\d)?)(?P<rest>.*)$").flatten()
    return pc.coalesce(_iso_clocks(*parts), text)


def _assume_zone(text: pa.Array, zone: str) -> pa.Array:
    """Give ISO timestamps that name no zone the offset that they have in this one."""
    is_local = pc.match_substring_regex(text, r"^\d{4}-\d\d-\d\d(T[\d:.]+)?$")
    local = cast_array(pc.if_else(is_local, text, None), pa.timestamp("us"))
    with refusing(f"is skipped or repeated when the clocks change in {zone}; add its offset"):
        stamps = pc.assume_timezone(local, zone)
    return pc.coalesce(stamps.cast(pa.timestamp("us", "UTC")).cast(text.type), text)


def _any_day(day: str) -> str:
    """Return any date that the day can mean, which is enough to tell a column's type."""
    iso = next(iter(_date_readings(day).values()), day)
    return iso if _LIKELY_YEAR.match(iso) and not day.isdigit() else day


def _date_readings(day: str) -> dict[str, str]:
    """Return the ISO date that a day stands for in each order in which it is a date."""
    day = _WEEKDAY.sub("", day.lower())
    ways: dict[str, tuple[str, ...]] = {}
    if found := _YEAR_FIRST.fullmatch(day):
        ways = dict.fromkeys(_ORDERS, tuple(filter(None, found.groups())))
    elif found := _YEAR_LAST.fullmatch(day):
        first, mark, second, last = found.groups()
        if mark != "." or len(last) == 4 or len(day) == 8:  # 1.2.10 is a version.
            ways = {"dmy": (last, second, first), "mdy": (last, first, second)}
            ways |= {"ymd": (first, second, last)} if len(first) == len(last) else {}
    elif (found := _NAMED_MONTH[0].fullmatch(day) or _NAMED_MONTH[1].fullmatch(day)) and (
        month := _MONTHS.get(found["month"])
    ):
        ways = dict.fromkeys(_ORDERS[:2], (found["year"], month, found["day"]))
        ways |= {"ymd": ways["dmy"]} if len(found["year"]) == 4 else {}
    readings = {}
    for order, (year, month, number) in ways.items():
        century = 0 if len(year) == 4 else 1900 if year >= "69" else 2000
        with suppress(ValueError):
            readings[order] = date(century + int(year), int(month), int(number)).isoformat()
    return readings


def _iso_clocks(clock: pa.Array, rest: pa.Array) -> pa.Array:
    fraction, half, zone = pc.extract_regex(rest, _MERIDIEM).flatten()
    clocks = _map_distinct(join_text(clock, pc.ascii_lower(half)), _iso_clock)
    zone = pc.replace_substring_regex(pc.ascii_trim_whitespace(zone), "^(UTC|GMT|z)$", "Z")
    return join_text(clocks, pc.replace_substring(fraction, ",", "."), zone)


def _iso_clock(text: str) -> str:
    hour, _, rest = text.partition(":")
    if not text.endswith(("a", "p")):
        return f"{hour:0>2}:{rest}"
    if not 1 <= int(hour) <= 12:
        return text
    hours = int(hour) % 12 + 12 * text.endswith("p")
    return f"{hours:02}:{rest[:-1]}:00"[:8]


def _map_distinct(text: pa.Array, function: Callable[[str], str]) -> pa.Array:
    encoded = text.dictionary_encode()
    values = pa.array(map(function, encoded.dictionary.to_pylist()), text.type)
    return values.take(encoded.indices)
