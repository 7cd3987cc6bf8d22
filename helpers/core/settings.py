"""What recipes and architectures share. Each is a frozen dataclass that is stored as JSON."""

import math
from collections.abc import Sequence
from dataclasses import asdict, field, fields
from typing import Any


def warm_cosine(done: float) -> float:
    """The share of the full learning rate at this share of the run: up fast, then down."""
    return min(1.0, done / 0.04) * (1 + math.cos(math.pi * done)) / 2


def check_ranges(
    recipe: object, above_zero: Sequence[str], shares: Sequence[str], not_negative: Sequence[str]
) -> None:
    """Refuse a recipe if one of these named fields is out of its range, or is NaN."""
    for name in above_zero:
        if not getattr(recipe, name) > 0:
            raise ValueError(f"{name} must be above 0, not {getattr(recipe, name)}.")
    for name in shares:
        if not 0 <= getattr(recipe, name) < 1:
            raise ValueError(f"{name} must be from 0 to below 1, not {getattr(recipe, name)}.")
    for name in not_negative:
        if not getattr(recipe, name) >= 0:
            raise ValueError(f"{name} cannot be negative.")


def optional(default: Any) -> Any:
    """A field that is stored only when it is changed, so that runs without it still resume."""
    return field(default=default, metadata={"optional": True})


def to_json(settings: Any) -> dict[str, Any]:
    defaults = {part.name: part.default for part in fields(settings) if part.metadata}
    return {k: v for k, v in asdict(settings).items() if k not in defaults or v != defaults[k]}


def as_tuples(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has only lists."""
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
    }
