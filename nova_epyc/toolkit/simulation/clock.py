# SPDX-License-Identifier: Apache-2.0
"""Reads the times of a trace, as databases and spreadsheets write them."""

from collections.abc import Iterable
import datetime
import re

from dateutil import parser  # type: ignore[import-untyped]

from nova_epyc import errors

_SECONDS = re.compile(r'[0-9]{1,15}(\.[0-9]{1,20})?')
_YEAR_FIRST = re.compile(
    r'(\d{4})[-/.\u5e74] ?(\d\d?)[-/.\u6708] ?(\d\d?)(?!\d)[.\u65e5]?'
)
_YEAR_LAST = re.compile(r'(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4})(?!\d)')
_NAMED_MONTH = re.compile(
    r'(\d\d?[- ][A-Z]+[- ]|[A-Z]+ \d\d?,? )\d{4}(?!\d)', re.IGNORECASE
)
_UTC = re.compile(r'(Z|UTC|GMT)(?=[+-]|$)', re.IGNORECASE)
_EXAMPLE = '2025-01-31 12:00:00'
_LONGEST = 100


class Clock:
    """Reads the times of one file, which are all numbers or all dates.

    :param texts: Every time in the file, since one date can show whether the
        others have the day first.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        dates = list(filter(None, map(_YEAR_LAST.match, texts)))
        self._day_first = any(int(date[1]) > 12 for date in dates)
        self._month_first = any(int(date[2]) > 12 for date in dates)
        self._dated: set[bool] = set()

    def seconds(self, name: str, text: str) -> float:
        """Return a time in seconds. ``name`` is its column, for errors."""
        number = _SECONDS.fullmatch(text)
        try:
            seconds = float(text) if number else self._timestamp(name, text)
        except (ValueError, ArithmeticError):
            raise errors.InputError(
                f'{name} must be a number such as 90.5 or a time such as '
                f'{_EXAMPLE}, not {text[:40]!r}'
            ) from None
        self._dated.add(not number)
        if len(self._dated) > 1:
            raise errors.InputError('times must be all numbers or all dates')
        return seconds

    def _timestamp(self, name: str, text: str) -> float:
        if len(text) > _LONGEST:
            raise ValueError(text)
        # dateutil would read UTC+1 as POSIX does: as one hour behind UTC.
        text = _UTC.sub('', self._with_iso_date(name, text))
        return float(parser.parse(text, tzinfos=_zone).timestamp())

    def _with_iso_date(self, name: str, text: str) -> str:
        """Rewrite the date of a time, so that dateutil need not guess."""
        if date := _YEAR_FIRST.match(text):
            year, month, day = map(int, date.groups())
        elif date := _YEAR_LAST.match(text):
            day, month, year = map(int, date.groups())
            if self._day_first == self._month_first and day != month:
                raise errors.InputError(
                    f'{name} {text!r} may have the day or the month first, '
                    f'and the other dates do not settle which; write the '
                    f'year first, as in {_EXAMPLE}'
                )
            if self._month_first:
                day, month = month, day
        elif date := _NAMED_MONTH.match(text):
            word = re.sub(r'[\d, -]', '', date[0])
            day, year = map(int, re.findall(r'\d+', date[0]))
            month = parser.parserinfo().month(word) or 0
        else:
            raise ValueError(text)
        return f'{datetime.date(year, month, day)}{text[date.end() :]}'


def _zone(name: str | None, offset: int | None) -> datetime.timezone:
    # A name such as CST stands for several zones.
    if name and offset is None:
        raise ValueError(name)
    return datetime.timezone(datetime.timedelta(seconds=offset or 0))
