"""How an answer is judged. The exercises, with their hints and solutions, are in the lessons."""

import copy
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

CASES = 25


@dataclass(frozen=True, repr=False)
class Verdict:
    passed: bool
    message: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"{'✓' if self.passed else '✗'} {self.message}"


UNTRIED = Verdict(False, "Not tried yet.")


@dataclass(frozen=True)
class Prediction:
    """A number to work out before running anything."""

    truth: Callable[[], float]  # measures it
    why: str  # said once it is right
    advice: str  # said while it is wrong

    def judge(self, answer: Any) -> Verdict:
        if answer is None:
            return UNTRIED
        try:
            number = float(answer)
        except (TypeError, ValueError):
            return Verdict(False, f"The answer is one number, not {_brief(answer)}.")
        truth = self.truth()
        if math.isclose(number, truth, rel_tol=0 if isinstance(truth, int) else 0.03):
            return Verdict(True, f"Right: {truth:.4g}. {self.why}")
        return Verdict(False, f"Not {number:g}. {self.advice}")


@dataclass(frozen=True)
class Function:
    """A function to write or mend. It is tried on seeded random cases."""

    case: Callable[[random.Random], tuple[Any, ...]]  # makes one set of arguments
    reference: Callable[..., Any]
    advice: str
    # What to say when the answer behaves like one of these typical mistakes.
    slips: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    def judge(self, answer: Any) -> Verdict:
        if not callable(answer):
            return Verdict(False, "Pass the function itself, without calling it.")
        for seed in range(CASES):
            with torch.random.fork_rng([]):
                torch.manual_seed(seed)
                arguments = self.case(random.Random(seed))
            given, described = copy.deepcopy(arguments), ", ".join(map(_brief, arguments))
            try:
                result = answer(*given)
            except Exception as error:  # the lesson must run on, whatever the answer does
                return Verdict(False, f"Given {described}, it raised {error!r}. {self.advice}")
            if result is None:
                return UNTRIED if seed == 0 else Verdict(False, f"Given {described}, it gave None.")
            if not all(map(_same, given, arguments)):
                return Verdict(False, f"It changed the caller's own data. {self.advice}")
            if not _same(result, expected := self.reference(*arguments)):
                slips = (why for why, slip in self.slips.items() if _same(result, slip(*arguments)))
                got, wanted = _brief(result), _brief(expected)
                what = (
                    f"{got}, not {wanted}" if got != wanted else "the right shape, but wrong values"
                )
                return Verdict(
                    False, f"Given {described}, it gave {what}. {next(slips, self.advice)}"
                )
        return Verdict(True, f"Right on all {CASES} random cases.")


def _same(first: Any, second: Any) -> bool:
    try:
        first, second = (torch.as_tensor(value).cpu().double() for value in (first, second))
    except (TypeError, ValueError, RuntimeError):
        return False
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-5, atol=1e-4)


def _brief(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        if value.dim() > 1:
            return f"a {'×'.join(map(str, value.shape))} tensor"
        if value.numel() > 6:
            return f"a tensor of {len(value)} values"
        value = (
            value.double().round(decimals=3).tolist()
            if value.is_floating_point()
            else value.tolist()
        )
    text = f"{value:.4g}" if isinstance(value, float) else repr(value)
    return text if len(text) < 70 else f"{text[:67]}…"
