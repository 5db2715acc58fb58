"""Time-varying parameters: a constant, an expression or keyframes.

`t` is the time in seconds from the start of the scene. An expression may also use `time`, the
seconds from the start of the video, and the audio features.
"""

import ast
import bisect
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Annotated, Any

import simpleeval
from pydantic import PlainSerializer, PlainValidator

from kgen.errors import InputError
from kgen.recipes.curves import compute_noise, smoothstep_between

MAX_EXPRESSION_CHARACTERS = 2_000
AUDIO_FEATURE_NAMES = ("level", "bass", "mid", "treble", "beat")

FUNCTIONS: dict[str, Callable[..., float]] = {
    **{name: getattr(math, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "log10", "floor", "ceil")},
    **{prefix + name: getattr(math, "a" + name)
       for prefix in ("a", "arc") for name in ("sin", "cos", "tan")},
    "abs": abs,
    "min": min,
    "max": max,
    "noise": compute_noise,
    "smoothstep": smoothstep_between,
    "round": lambda x: round(x),
    "where": lambda condition, if_true, if_false: if_true if condition else if_false,
}  # fmt: skip
# Products and powers are taken in floating point, so no expression can build a huge integer.
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda a, b: float(a) * b,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Load, *_OPERATORS)


class Expression:
    """An arithmetic expression over named variables, which evaluates to NaN where undefined."""

    def __init__(self, text: str, variables: tuple[str, ...] = ("t",)) -> None:
        if len(text) > MAX_EXPRESSION_CHARACTERS:
            raise InputError(f"this is past the limit of {MAX_EXPRESSION_CHARACTERS} characters")
        self.text = " ".join(text.split())
        try:
            self._tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise InputError(f"{text!r} is no number, nor an expression like 0.1*sin(t)") from None
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Name):
                if node.id not in (*variables, "pi", *FUNCTIONS):
                    known_names = ", ".join((*variables, "pi", *FUNCTIONS))
                    raise InputError(f"{node.id!r} in {text!r} is unknown; use {known_names}")
            elif isinstance(node, ast.BitXor):
                raise InputError(f"write a power in {text!r} as **, not ^")
            elif not isinstance(node, _SYNTAX) and not (
                isinstance(node, ast.Constant) and type(node.value) in (int, float)
            ):
                raise InputError(f"{text!r} should be plain arithmetic, with . as decimal point")
        self.term_count = sum(isinstance(node, ast.expr) for node in ast.walk(self._tree))
        self.names = {node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name)}
        self._evaluator = simpleeval.SimpleEval(_OPERATORS, FUNCTIONS)

    def __call__(self, **variables: float) -> float:
        self._evaluator.names = {"pi": math.pi, **variables}
        try:
            return float(self._evaluator.eval(self.text, self._tree))
        except (ArithmeticError, ValueError):
            return math.nan
        except (TypeError, RecursionError, simpleeval.InvalidExpression) as error:
            raise InputError(f"{self.text!r} cannot be evaluated: {error}") from None


def _parse_number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{value!r} should be a number, as in the keyframes {{0: 0.3, 2.5: 0.6}}")
    return number


class Schedule:
    """A parameter as a function of time.

    Keyframes are interpolated linearly and clamped outside their range. Keyframes under the key
    `time` are relative to the start of the video instead of the scene.
    """

    def __init__(self, source: Any) -> None:
        self._expression: Expression | None = None
        self.source: float | str | dict[float, float] | dict[str, dict[float, float]]
        self._uses_global_time = isinstance(source, Mapping) and list(source) == ["time"]
        if isinstance(source, Mapping):
            raw_keyframes = source["time"] if self._uses_global_time else source
            pairs = raw_keyframes.items() if isinstance(raw_keyframes, Mapping) else ()
            keyframes = dict(sorted((_parse_number(t), _parse_number(v)) for t, v in pairs))
            if not keyframes or len(keyframes) < len(pairs):
                raise InputError("keyframes need one value at each time, as in {0: 0.3, 2.5: 0.6}")
            self.source = {"time": keyframes} if self._uses_global_time else keyframes
            self._times, self._values = list(keyframes), list(keyframes.values())
            return
        try:
            self.source = _parse_number(source)
            self._times, self._values = [0], [self.source]
        except InputError:
            self._expression = Expression(str(source), ("t", "time", *AUDIO_FEATURE_NAMES))
            self.source = self._expression.text

    @property
    def term_count(self) -> int:
        """The number of expression nodes, a measure of the cost of one evaluation."""
        return self._expression.term_count if self._expression else 1

    @property
    def audio_feature_names(self) -> set[str]:
        """The names of the audio features that the expression reads."""
        return self._expression.names & set(AUDIO_FEATURE_NAMES) if self._expression else set()

    @property
    def last_change_time(self) -> float:
        """The scene time in seconds after which scene-relative keyframes are constant."""
        if self._expression or self._uses_global_time:
            return 0
        changes = zip(self._times[1:], itertools.pairwise(self._values), strict=True)
        return max(
            (t for t, (previous_value, next_value) in changes if previous_value != next_value),
            default=0,
        )

    def format_as_global_keyframes(self) -> str:
        """Return the keyframes in the `{time: ...}` syntax, relative to the video's start."""
        pairs = zip(self._times, self._values, strict=True)
        return "{time: {" + ", ".join(f"{t:g}: {value:g}" for t, value in pairs) + "}}"

    def __call__(
        self,
        t: float,
        scene_start: float = 0,
        audio_features: Mapping[str, float] = MappingProxyType({}),
    ) -> float:
        if self._expression:
            value = self._expression(t=t, time=scene_start + t, **audio_features)
            if not math.isfinite(value):
                raise InputError(f"{self.source!r} has no value at t = {t:g}")
            return value
        if self._uses_global_time:
            t += scene_start
        times, values = self._times, self._values
        next_index = bisect.bisect(times, t)
        if next_index in (0, len(times)):
            return values[-1 if next_index else 0]
        fraction = (t - times[next_index - 1]) / (times[next_index] - times[next_index - 1])
        return values[next_index - 1] + fraction * (values[next_index] - values[next_index - 1])


ScheduleField = Annotated[
    Schedule,
    PlainValidator(lambda value: value if isinstance(value, Schedule) else Schedule(value)),
    PlainSerializer(lambda schedule: schedule.source),
]
