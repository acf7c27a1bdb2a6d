"""Decimal text to doubles and back, exactly, inside kernels.

Reading follows Eisel and Lemire, and writing Giulietti's Schubfach. Both multiply by 128 bits of a power of ten.
A text must end with `PADDING`, since digits are read eight at a time.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fastopt.jit import bits_of, double, formula, from_bits, high_product, leading_zeros, signed, trailing_zeros
from fastopt.jit import unsigned as u64

Text = NDArray[np.uint8]
PADDING = b"\n" + bytes(8)
# The most bytes that one number is written in.
LONGEST = len("-1.2345678901234567e-308")

_PLUS, _MINUS, _POINT, _ZERO, _E = b"+-.0e"
_LOWER_CASE = 0x20
_MAX_DIGITS = 19
_LEAST_POWER, _MOST_POWER = -342, 324
_HIDDEN_BIT = 1 << 52
_TENS = np.array([10**k for k in range(_MAX_DIGITS + 1)], np.uint64)


def _leading_bits(power: int, round_up: bool) -> tuple[int, int]:
    """The first 128 bits of a power of ten, as two words."""
    five = 5 ** abs(power)
    above, below = (five << 128, 1 << five.bit_length()) if power >= 0 else (1 << 127 + five.bit_length(), five)
    return divmod((above + round_up * (below - 1)) // below, 1 << 64)


_POWERS = range(_LEAST_POWER, _MOST_POWER + 1)
_FOR_READING = np.array([_leading_bits(power, -27 <= power < 0) for power in _POWERS], np.uint64)
_FOR_WRITING = np.array([_leading_bits(power, True) for power in _POWERS], np.uint64)


@formula
def byte(text: Text, at: int) -> int:
    return signed(text[u64(at)])


@formula
def four_bytes(text: Text, at: int) -> int:
    """The first is the lowest. The compiler makes one load of them."""
    return byte(text, at) | byte(text, at + 1) << 8 | byte(text, at + 2) << 16 | byte(text, at + 3) << 24


@formula
def _eight_digits(digits: int) -> int:
    pairs = digits * u64(10) + (digits >> u64(8))
    mask = u64(0x000000FF000000FF)
    return ((pairs & mask) * u64(100 + (10**6 << 32)) + (pairs >> u64(16) & mask) * u64(1 + (10**4 << 32))) >> u64(32)


@formula
def read_digits(text: Text, at: int, number: int) -> tuple[int, int]:
    """Append a run of digits to an unsigned number, modulo 2⁶⁴. Return it, and where the run ends."""
    while True:
        digits = u64(four_bytes(text, at) | four_bytes(text, at + 4) << 32) ^ u64(0x3030303030303030)
        others = ((digits + u64(0x7676767676767676)) | digits) & u64(0x8080808080808080)
        if others:
            count = trailing_zeros(others) >> 3
            return number * _TENS[u64(count)] + _eight_digits(digits << u64(56 - 8 * count) << u64(8)), at + count
        number, at = number * u64(10**8) + _eight_digits(digits), at + 8


@formula
def _binary_exponent(power: int) -> int:
    """⌊log₂ 10^power⌋."""
    return power * 217706 >> 16


@formula
def _nearest(digits: int, power: int) -> float:
    """The double nearest to digits·10^power, with ties to even."""
    if digits == u64(0) or power < _LEAST_POWER:
        return 0.0
    if power > 308:
        return math.inf
    zeros, row = leading_zeros(digits), u64(power - _LEAST_POWER)
    digits <<= u64(zeros)
    high, low = high_product(digits, _FOR_READING[row, 0]), digits * _FOR_READING[row, 0]
    if high & u64(0x1FF) == u64(0x1FF):  # a carry could reach the bits that are kept
        rest = high_product(digits, _FOR_READING[row, 1])
        low += rest
        high += u64(rest > low)
    spare = 9 + signed(high >> u64(63))
    mantissa, exponent = signed(high >> u64(spare)), _binary_exponent(power) + spare - zeros + 1077
    if exponent <= 0:
        return from_bits((mantissa >> min(1 - exponent, 60)) + 1 >> 1)
    if low <= u64(1) and -4 <= power <= 23 and mantissa & 3 == 1 and u64(mantissa << spare) == high:
        mantissa -= 1
    return math.inf if exponent >= 2047 else from_bits((exponent - 1 << 52) + (mantissa + 1 >> 1))


@formula
def _leading_digits(text: Text, start: int, stop: int) -> tuple[int, int]:
    """As many significant digits as fit a word, and the count of those that follow."""
    digits, n_dropped = u64(0), 0
    for at in range(start, stop):
        if byte(text, at) != _POINT:
            if digits < _TENS[_MAX_DIGITS - 1]:
                digits = digits * u64(10) + u64(byte(text, at) - _ZERO)
            else:
                n_dropped += 1
    return digits, n_dropped


@formula
def read_number(text: Text, at: int) -> tuple[float, int]:
    """A decimal number and where it ends. NaN if there is none, or if digits past the 19th decide the rounding."""
    negative = byte(text, at) == _MINUS
    start = at + (negative | (byte(text, at) == _PLUS))
    if byte(text, start + 1) == _POINT and 0 <= byte(text, start) - _ZERO <= 9:
        digits, at = u64(byte(text, start) - _ZERO), start + 1
    else:
        digits, at = read_digits(text, start, u64(0))
    n_digits, power, point = at - start, 0, at
    if byte(text, at) == _POINT:
        digits, at = read_digits(text, at + 1, digits)
        power = point + 1 - at
        n_digits -= power
    stop = at
    if n_digits == 0:
        return math.nan, at
    if byte(text, at) | _LOWER_CASE == _E:
        first = at + 1 + ((byte(text, at + 1) == _MINUS) | (byte(text, at + 1) == _PLUS))
        exponent, at = read_digits(text, first, u64(0))
        if not 0 < at - first < _MAX_DIGITS:
            return math.nan, at
        power += -signed(exponent) if byte(text, first - 1) == _MINUS else signed(exponent)
    n_dropped = 0
    if n_digits > _MAX_DIGITS:
        while byte(text, start) == _ZERO or byte(text, start) == _POINT:
            start += 1
        if stop - start > _MAX_DIGITS:
            digits, n_dropped = _leading_digits(text, start, stop)
    if power == 0 and n_digits < 16:
        value = double(signed(digits))
    else:
        value = _nearest(digits, power + n_dropped)
        if n_dropped and value != _nearest(digits + u64(1), power + n_dropped):
            return math.nan, at
    return from_bits(bits_of(value) | signed(negative) << 63), at


@formula
def _scaled(row: int, factor: int) -> int:
    """The top word of a product with a power of ten, made odd if it is not exact."""
    middle = _FOR_WRITING[row, 0] * u64(factor)
    total = middle + high_product(_FOR_WRITING[row, 1], u64(factor))
    return signed(high_product(_FOR_WRITING[row, 0], u64(factor)) + u64(total < middle) | u64(total > u64(1)))


@formula
def _shortest(bits: int) -> tuple[int, int]:
    """The fewest digits that read back as this positive double, perhaps with zeros after them, and their power."""
    fraction, biased = bits & _HIDDEN_BIT - 1, bits >> 52
    mantissa, exponent = (fraction | _HIDDEN_BIT, biased - 1075) if biased else (fraction, -1074)
    lopsided = (fraction == 0) & (biased > 1)  # the double below is half as far as the one above
    power = exponent * 1262611 - 524031 * lopsided >> 22
    shift, row = exponent + _binary_exponent(-power) + 1, u64(-power - _LEAST_POWER)
    # In quarters of the last digit: the double, and the ends of the interval that rounds to it.
    centre = _scaled(row, 4 * mantissa << shift)
    lowest = _scaled(row, 4 * mantissa - 2 + lopsided << shift) + (mantissa & 1)
    highest = _scaled(row, 4 * mantissa + 2 << shift) - (mantissa & 1)
    digits, tens = centre >> 2, signed(u64(centre) // u64(40))
    if tens and (lowest <= 40 * tens) != (40 * tens + 40 <= highest):
        return tens + (40 * tens + 40 <= highest), power + 1
    if (lowest <= 4 * digits) != (4 * digits + 4 <= highest):
        return digits + (4 * digits + 4 <= highest), power
    return digits + (centre + (digits & 1) > 4 * digits + 2), power


@formula
def _count_digits(number: int) -> int:
    guess = (64 - leading_zeros(u64(number | 1))) * 1233 >> 12
    return guess + (u64(number | 1) >= _TENS[u64(guess)])


@formula
def _write_digits(text: Text, at: int, number: int, count: int) -> int:
    rest, place = u64(number), at + count
    while place - at >= 2:
        pair, rest, place = np.uint32(rest % u64(100)), rest // u64(100), place - 2
        text[u64(place)], text[u64(place + 1)] = _ZERO + pair // np.uint32(10), _ZERO + pair % np.uint32(10)
    if place > at:
        text[u64(at)] = _ZERO + signed(rest)
    return at + count


@formula
def write_integer(text: Text, at: int, number: int) -> int:
    """Write a number that is not negative, and return where it ends."""
    return _write_digits(text, at, number, _count_digits(number))


@formula
def write_byte(text: Text, at: int, character: int) -> int:
    text[u64(at)] = character
    return at + 1


_NAN, _INFINITY = tuple(b"nan"), tuple(b"inf")


@formula
def write_number(text: Text, at: int, value: float) -> int:
    """Write what `repr` would, less any final ".0", and return where it ends."""
    if bits_of(value) < 0 and value == value:
        at = write_byte(text, at, _MINUS)
    size = abs(value)
    if not size < math.inf:
        for letter in _INFINITY if size == math.inf else _NAN:
            at = write_byte(text, at, letter)
        return at
    if size < 1e16 and size == double(signed(size)):
        return write_integer(text, at, signed(size))
    digits, power = _shortest(bits_of(size))
    while u64(digits) % u64(10) == u64(0):
        digits, power = signed(u64(digits) // u64(10)), power + 1
    count = _count_digits(digits)
    exponent = count + power - 1
    if -4 <= exponent < 0:
        return _write_digits(text, write_byte(text, write_byte(text, at, _ZERO), _POINT), digits, -power)
    n_whole = exponent + 1 if 0 <= exponent < 16 else 1
    stop = _write_digits(text, at + 1, digits, count)
    for place in range(at, at + n_whole):
        text[u64(place)] = text[u64(place + 1)]
    text[u64(at + n_whole)] = _POINT
    if 0 <= exponent < 16:
        return stop
    at = write_byte(text, write_byte(text, stop - (count == 1), _E), _MINUS if exponent < 0 else _PLUS)
    return _write_digits(text, at, abs(exponent), 2 + (abs(exponent) >= 100))
