"""The ways in which digits are said."""

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def digit_by_digit(digits: str) -> str:
    """Return the digits as words, so that no later rule takes them for a number."""
    return " ".join(DIGITS[int(digit)] for digit in digits)


def in_groups(digits: str) -> str:
    """Read digit by digit, with a pause after every three until at most five are left."""
    if len(digits) <= 5:
        return digit_by_digit(digits)
    return f"{digit_by_digit(digits[:3])}, {in_groups(digits[3:])}"


def in_pairs(digits: str) -> str:
    """Read the digits as a year or a room number is read: 19 99, 2 oh 5, 16 hundred."""
    head = digits[:-2]
    tail = digits[-2:]
    if digits.endswith("000"):
        return digits
    if tail == "00":
        return f"{head} hundred"
    return f"{head} oh {tail[1]}" if tail[0] == "0" else f"{head} {tail}"


def ordinal(number: int) -> str:
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"


def with_unit(number: int, unit: str) -> str:
    return f"{number} {unit}" if number == 1 else f"{number} {unit}s"
