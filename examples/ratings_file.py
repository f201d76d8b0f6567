"""Reads a table of ratings as people save it, or stops with the row, the value and the fix."""

import argparse
import csv
import io
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

COLUMNS = {"user": "userId", "item": "movieId", "rating": "rating", "time": "timestamp"}
WITHOUT = {"rating": "to count every row as a like", "time": "to hold out at random"}
SEPARATORS = "\t", "::", ";", "|", ","  # the comma loses a tie, as it may be a decimal mark
MISSING = "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N"


def add_flags(flags: argparse._ArgumentGroup) -> None:
    flags.add_argument("--sep", help=r"its separator (default: one of , ; \t | :: or else spaces)")
    flags.add_argument("--encoding", default="utf-8", help="(default: utf-8)")
    flags.add_argument("--skip-lines", type=int, default=0, metavar="N", help="such as a title")
    flags.add_argument(
        "--no-header",
        action="store_true",
        help="the columns are user, item, rating and time, or the flags below give their numbers",
    )
    for role, name in COLUMNS.items():
        flags.add_argument(f"--{role}-column", metavar="NAME", help=f"(default: {name})")
    for role, purpose in WITHOUT.items():
        flags.add_argument(f"--no-{role}", action="store_true", help=f"read no {role}, {purpose}")
    flags.add_argument(
        "--missing",
        nargs="*",
        default=MISSING,
        metavar="ID",
        help=f"ids that mean unknown, whose rows are left out (default: {' '.join(MISSING)})",
    )
    flags.add_argument(
        "--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y (default: numbers or ISO 8601)"
    )
    flags.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',': settles what 1,234 means"
    )


def roles(flags: argparse.Namespace) -> list[str]:
    return [role for role in COLUMNS if not (role in WITHOUT and getattr(flags, f"no_{role}"))]


def read(flags: argparse.Namespace) -> pd.DataFrame:
    """A column for each of `roles(flags)`. Ids are text."""
    try:
        cells, sep = _cells(flags)
        names = _column_names(list(cells), flags)
        table = pd.DataFrame({role: cells[name].str.strip() for role, name in names.items()})
        table = _without_unknown(table[(table != "").any(axis=1)], flags.missing)
        if table.empty:
            raise ValueError("it has no rows.")
        for ids in table["user"], table["item"]:
            _refuse(
                ids, ids == "", "where an id should be. To leave out such rows, add --missing ''."
            )
            _refuse(ids, ids.str.contains("\n", regex=False), "which lacks its closing quote.")
        if "rating" in table:
            numbers = _numbers(table["rating"], sep, flags.decimal)
            _refuse(table["rating"], numbers.isna(), "where a number like 4.5 should be.")
            table["rating"] = numbers
        if "time" in table:
            table["time"] = _times(table["time"], sep, flags)
    except UnicodeError as error:
        raise SystemExit(
            f"{flags.ratings} is not {flags.encoding}: pass --encoding, such as cp1252 or utf-16."
        ) from error
    except (OSError, ValueError, LookupError, re.error) as error:
        raise SystemExit(f"Cannot read {flags.ratings}: {error}") from error
    return table


def _without_unknown(table: pd.DataFrame, missing: list[str]) -> pd.DataFrame:
    """Anonymous visitors are not one user."""
    for role in "user", "item":
        if (unknown := table[role].isin(missing)).any():
            print(
                f"Left out {unknown.sum():,} of {len(table):,} rows, whose {role} is unknown: "
                f"{sorted(set(table[role][unknown]))}. --missing sets which ids mean that.",
                file=sys.stderr,
            )
            table = table[~unknown]
    return table


def _refuse(column: pd.Series, bad: pd.Series, why: str) -> None:
    if bad.any():
        row = bad.idxmax()
        raise ValueError(f"data row {row + 1} has {column[row][:60]!r} as its {column.name}, {why}")


def _cells(flags: argparse.Namespace) -> tuple[pd.DataFrame, str]:
    """The file as text, and its separator. With no header, columns are named from '1'."""
    path = Path(flags.ratings)
    piped = path.read_bytes() if path.is_fifo() else None  # it is read twice

    def read_csv(**options: Any) -> pd.DataFrame:
        return pd.read_csv(
            flags.ratings if piped is None else io.BytesIO(piped),
            encoding=flags.encoding,
            skiprows=flags.skip_lines,
            dtype=str,
            na_filter=False,
            **options,
        )

    line = read_csv(sep="\x1f", header=None, nrows=1, quoting=csv.QUOTE_NONE).iat[0, 0]
    found = max((sep for sep in SEPARATORS if sep in line), key=line.count, default=" ")
    sep = flags.sep.replace(r"\t", "\t") if flags.sep else found
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            cells = read_csv(
                sep=r"\s+" if sep == " " else sep,  # columns may be lined up
                engine="c" if len(sep) == 1 else "python",
                header=None if flags.no_header else 0,
                index_col=False,
                skipinitialspace=True,
            )
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise ValueError(
            f"every row should close its quotes, and have as many fields between {sep!r} as the "
            f"first line, {line[:80]!r}. If that is not the header, add --skip-lines.\n"
            f"pandas says: {str(error).strip()}"
        ) from error
    cells.columns = [str(name + 1) if flags.no_header else name for name in cells]
    cells = cells.fillna("")
    if sep == " " and (short := cells.iloc[:, -1] == "").any():  # its later fields have shifted
        raise ValueError(
            f"data row {short.idxmax() + 1} has fewer fields between spaces than the first line, "
            f"{line[:80]!r}. If that is not the header, add --skip-lines. Write NA for a gap."
        )
    return cells, sep


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _column_names(present: list[str], flags: argparse.Namespace) -> dict[str, str]:
    """Each role's column. A name matches in any letter case, with or without spaces, _ and -."""
    defaults = dict(zip(COLUMNS, "1234", strict=True)) if flags.no_header else COLUMNS
    names, fixes = {}, []
    for role in roles(flags):
        wanted = getattr(flags, f"{role}_column") or defaults[role]
        alike = [name for name in present if _plain(name) == _plain(wanted)]
        found = [name for name in alike if name.strip() == wanted] or alike
        if len(found) == 1:
            names[role] = found[0]
        elif found:
            fixes.append(f"The {role} could be any of {found}: choose with --{role}-column.")
        else:
            without = f", or --no-{role} {WITHOUT[role]}" if role in WITHOUT else ""
            fixes.append(f"It has no column {wanted!r}: name one with --{role}-column{without}.")
    if not fixes:
        return names
    if len(present) == 1:
        fixes = ["That is one column: check --sep and --encoding, or --skip-lines past a title."]
    elif not names and any(re.fullmatch(r"[\d.,]+", name) for name in present):
        fixes = ["That looks like a rating, not a header: add --no-header."]
    elif not names:
        fixes.append("If the header is further down, add --skip-lines.")
    raise ValueError("\n".join([f"its columns are {present}.", *fixes]))


def _numbers(text: pd.Series, sep: str, decimal: str | None) -> pd.Series:
    """NaN where there is no finite number. Unless `decimal` is given, either mark is one."""
    codes, distinct = text.factorize()  # ratings have few values
    if decimal:
        thousands = re.escape("," if decimal == "." else ".")
        distinct = distinct.str.replace(rf"(?<=\d){thousands}(?=\d{{3}}(?!\d))", "", regex=True)
        distinct = distinct.where(~distinct.str.contains(thousands))
    else:
        for mark in ",." if sep == ";" else ",":  # semicolons go with writing a thousand as 1.000
            marked = distinct[distinct.str.contains(mark, regex=False)]
            if len(marked) and marked.str.fullmatch(r"-?[1-9]\d{0,2}([.,]\d{3})+").all():
                why = f"where {mark!r} may mark thousands. Add --decimal ',' or --decimal '.'"
                _refuse(text, text == marked[0], f"{why}, whichever comes before a fraction.")
    numbers = pd.to_numeric(distinct.str.replace(",", "."), errors="coerce")
    return pd.Series(numbers.where(np.isfinite(numbers)).take(codes), text.index)


def _times(text: pd.Series, sep: str, flags: argparse.Namespace) -> pd.Series:
    # Most of the first rows say which kind it is, so that a stray value gets the blame.
    if not flags.date_format and _numbers(text[:100], sep, flags.decimal).notna().mean() > 0.5:
        times = _numbers(text, sep, flags.decimal)
        _refuse(text, times.isna(), "where other rows have a number.")
        if times.between(1011900, 31122099).all() and (times % 10_000).between(1900, 2099).all():
            why = "which looks like a date. Add --date-format %d%m%Y or --date-format %m%d%Y."
            _refuse(text, times.notna(), why)
        return times
    times = pd.to_datetime(text, format=flags.date_format or "ISO8601", utc=True, errors="coerce")
    wanted = flags.date_format or "a number, or a date like 2024-01-31"
    advice = "Correct it, or give the form: 31.01.2024 18:30 is --date-format '%d.%m.%Y %H:%M'."
    _refuse(text, times.isna(), f"which is not {wanted}. {advice}")
    return times
