"""Integer division that rounds up."""


def cdiv(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return cdiv(value, unit) * unit
