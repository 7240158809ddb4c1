"""The ways in which digits are said."""

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def one_by_one(digits: str) -> str:
    """As words, which no later rule takes for a number."""
    return " ".join(DIGITS[int(digit)] for digit in digits)


def in_groups(digits: str) -> str:
    """One by one, with a pause after every three. Up to five need none."""
    if len(digits) <= 5:
        return one_by_one(digits)
    return f"{one_by_one(digits[:3])}, {in_groups(digits[3:])}"


def in_pairs(digits: str) -> str:
    """As a year, a room or a house is: 19 99, 2 oh 5, 16 hundred."""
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


def counted(number: int, unit: str) -> str:
    return f"{number} {unit}" if number == 1 else f"{number} {unit}s"
