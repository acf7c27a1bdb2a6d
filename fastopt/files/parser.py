"""Parse whole lines of LIBSVM text, or say what is wrong with them."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastopt.files.decimals import PADDING, Text, byte, four_bytes, read_digits, read_number
from fastopt.jit import Floats, Integers, formula, from_bits, kernel, signed, unsigned

# Indices and the width then fit 32 bits.
MAX_INDEX = 2**31 - 2

_SPACE, _TAB, _FEED, _RETURN, _HASH, _COLON, _ZERO, _NINE = b" \t\n\r#:09"
_QID, _BYTE_ORDER_MARK = (int.from_bytes(word.encode(), "little") for word in ("qid:", "\ufeff"))
_QUIET_NAN = 0x7FF8 << 48
_TOKEN = re.compile(rb"[^ \t\r\n#]*")
_NUMBER = re.compile(rb"[+-]?+((\d++\.?+\d*+|\.\d++)(e[+-]?+\d++)?|inf(inity)?|nan)", re.IGNORECASE)


class Limits(NamedTuple):
    """What a file may hold. NaN is allowed only where infinity is."""

    lowest_index: int = 0
    highest_index: int = MAX_INDEX
    magnitude: float = math.inf


class Block(NamedTuple):
    """Rows with sorted indices, which are as the file has them."""

    labels: Floats
    pointers: Integers
    indices: Integers
    values: Floats
    n_lines: int
    lowest_index: int
    highest_index: int
    share: float  # of the file, up to the end of these rows; 0 if that is unknown


class BadLine(Exception):
    """The arguments are the number of lines before it in its text, and the cause."""


@kernel
def _count(text: Text) -> tuple[int, int]:
    """No more rows and entries than this. Narrow counters let the loop take many bytes at once."""
    n_rows = n_entries = 0
    for start in range(0, text.size, 1 << 15):
        ends = colons = np.uint16(0)
        for at in range(unsigned(start), unsigned(min(start + (1 << 15), text.size))):
            ends = np.uint16(ends + np.uint16((text[at] == _FEED) | (text[at] == _RETURN)))
            colons = np.uint16(colons + np.uint16(text[at] == _COLON))
        n_rows, n_entries = n_rows + signed(ends), n_entries + signed(colons)
    return n_rows, n_entries


@formula
def _ends_row(character: int) -> bool:
    return (character == _FEED) | (character == _RETURN) | (character == _HASH)


@formula
def _ends_token(character: int) -> bool:
    return (character == _SPACE) | (character == _TAB) | _ends_row(character)


@formula
def _skip_blanks(text: Text, at: int) -> int:
    while byte(text, at) == _SPACE or byte(text, at) == _TAB:
        at += 1
    return at


@formula
def _skip_query(text: Text, start: int) -> int:
    if four_bytes(text, start) != _QID:
        return start
    at = start + 4
    while _ZERO <= byte(text, at) <= _NINE:
        at += 1
    return at if at > start + 4 and _ends_token(byte(text, at)) else start


@formula
def _number(text: Text, start: int, magnitude: float) -> tuple[float, int]:
    """Anything but a plain number is left to Python, as a NaN that holds its position."""
    value, at = read_number(text, start)
    if abs(value) <= magnitude and _ends_token(byte(text, at)):
        return value, at
    while not _ends_token(byte(text, at)):
        at += 1
    return from_bits(_QUIET_NAN | start), at


@kernel
def _parse(
    text: Text, stop: int, limits: Limits, labels: Floats, starts: Integers, pointers: Integers, indices: Integers,
    values: Floats,
) -> tuple[int, int, int, int, int, bool, bool]:  # fmt: skip
    """Return where a bad token starts or else -1, the counts of rows and lines, the least and the greatest index, and
    whether any row's indices fail to rise, and whether any number is left to Python."""
    at = n_rows = n_entries = n_lines = signed(0)
    lowest, highest, disordered, unread, bad = MAX_INDEX, -1, False, False, -1
    while at < stop and bad < 0:
        at = _skip_blanks(text, at + 3 * (four_bytes(text, at) & 0xFFFFFF == _BYTE_ORDER_MARK))
        if not _ends_row(byte(text, at)):
            starts[n_rows], previous = at, -1
            labels[n_rows], at = _number(text, at, limits.magnitude)
            unread |= math.isnan(labels[n_rows])
            at = _skip_blanks(text, at)
            while not _ends_row(byte(text, at)):
                digits, colon = read_digits(text, at, unsigned(0))
                index = signed(digits)
                if not (0 < colon - at < 19 and byte(text, colon) == _COLON):
                    after = _skip_query(text, at)
                    if after > at:
                        at = _skip_blanks(text, after)
                        continue
                    index = -1
                if not limits.lowest_index <= index <= limits.highest_index:
                    bad = at
                    break
                value, at = _number(text, colon + 1, limits.magnitude)
                indices[unsigned(n_entries)], values[unsigned(n_entries)] = index, value
                disordered, unread = disordered | (index <= previous), unread | math.isnan(value)
                lowest, highest, previous, n_entries = min(lowest, index), max(highest, index), index, n_entries + 1
                at = _skip_blanks(text, at)
            n_rows += 1
            pointers[n_rows] = n_entries
        while byte(text, at) != _FEED and byte(text, at) != _RETURN:
            at += 1
        at += 1 + ((byte(text, at) == _RETURN) & (byte(text, at + 1) == _FEED))
        n_lines += 1
    return bad, n_rows, n_lines, lowest, highest, disordered, unread


def parse(text: bytes, limits: Limits, share: float = 0.0) -> Block:
    """The rows of whole lines that are followed by `PADDING`."""
    view = np.frombuffer(text, np.uint8)
    most_rows, most_entries = _count(view)
    labels, starts, pointers = np.empty(most_rows), np.empty(most_rows, np.int32), np.zeros(most_rows + 1, np.int32)
    indices, values = np.empty(most_entries, np.int32), np.empty(most_entries)
    bad, n_rows, n_lines, lowest, highest, disordered, unread = _parse(
        view, len(text) - len(PADDING), limits, labels, starts, pointers, indices, values
    )
    labels, pointers = labels[:n_rows], pointers[: n_rows + 1]
    indices, values = indices[: pointers[-1]], values[: pointers[-1]]
    faults = [(bad, _index_fault(_token(text, bad), limits))] if bad >= 0 else []
    if unread:
        faults += _read_the_rest(text, labels, "label", limits) + _read_the_rest(text, values, "value", limits)
    if disordered:
        rows = sp.csr_array((values, indices, pointers), (n_rows, highest + 1))
        rows.sort_indices()
        indices, values = rows.indices, rows.data
        repeats = np.append(False, indices[1:] == indices[:-1])
        repeats[pointers[pointers < repeats.size]] = False
        for first in np.flatnonzero(repeats)[:1]:
            row = np.searchsorted(pointers, first, "right") - 1
            faults.append((starts[row] + 1, f"the index {indices[first]} is repeated"))
    if faults:
        at, cause = min(faults)
        raise BadLine(count_lines(text[:at]), cause)
    return Block(labels, pointers, indices, values, n_lines, lowest, highest, share)


def count_lines(text: bytes) -> int:
    """Those that have ended."""
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def _token(text: bytes, start: int) -> bytes:
    return _TOKEN.match(text, start).group()  # type: ignore[union-attr]


def _read_the_rest(text: bytes, numbers: Floats, kind: str, limits: Limits) -> list[tuple[Any, str]]:
    """Fill in the numbers that the kernel left, up to the first fault."""
    places = np.flatnonzero(np.isnan(numbers))
    for place, start in zip(places.tolist(), (numbers[places].view(np.int64) ^ _QUIET_NAN).tolist(), strict=True):
        if not _NUMBER.fullmatch(token := _token(text, start)):
            return [(start, _number_fault(token, kind))]
        numbers[place] = number = float(token)
        if limits.magnitude < math.inf and not abs(number) <= limits.magnitude:
            return [(start, f"the {kind} {_shown(token)} must be finite and at most {limits.magnitude:g} in size")]
    return []


def _shown(token: bytes) -> str:
    return repr(token[:40].decode(errors="replace") + "..." * (len(token) > 40))


def _number_fault(token: bytes, kind: str) -> str:
    if re.search(rb"[\x00-\x08\x0e-\x1f\xfe\xff]", token[:40]):
        return "this is not plain text; save it as UTF-8, or if it is compressed end its name in .gz, .bz2 or .xz"
    if not token:
        return "a colon has no value after it"
    hint = ""
    if kind == "value" and re.fullmatch(rb"[+-]?[\d.]*+,\d++([eE][+-]?\d++)?", token):
        hint = "; write a decimal point, not a comma"
    elif b"," in token or b";" in token:
        hint = "; CSV files, decimal commas and lists of labels are not LIBSVM, whose lines are 'label index:value ...'"
    elif kind == "label" and b":" in token:
        hint = "; each line must start with its label"
    return f"the {kind} {_shown(token)} is not a number{hint}"


def _index_fault(token: bytes, limits: Limits) -> str:
    index, colon, _ = token.partition(b":")
    if not colon:
        return f"expected index:value, but found {_shown(token)}; a table of plain values is not LIBSVM"
    if index == b"qid":
        return f"the query {_shown(token)} is not a whole number"
    if not index.isdigit():
        return f"the index in {_shown(token)} is not a whole number of 0 or more"
    if len(index) > 18 or int(index) > MAX_INDEX:
        return f"the index {_shown(index)} is above the limit of {MAX_INDEX:,}"
    if int(index) < limits.lowest_index:
        return "it has the index 0, but this data set's indices start at 1"
    return f"the index {int(index)} is beyond the last column, whose index is {limits.highest_index}"
