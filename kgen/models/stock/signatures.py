"""Read a pipeline class's signatures from diffusers' source, since importing it needs torch."""

import ast
import re
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

REQUIRED = object()  # The default of a parameter that has none.
FRAME_COUNT_PARAMETERS = "num_frames", "frames", "video_length"
FPS_PARAMETERS = "frame_rate", "fps", "target_fps"


class PipelineSignature(NamedTuple):
    name: str
    parameters: dict[str, Any]  # The defaults of `__call__`, with None for any but a literal.
    init_parameters: dict[str, Any]
    source: str

    @property
    def is_video(self) -> bool:
        return bool(self.find_parameter(*FRAME_COUNT_PARAMETERS))

    def find_parameter(self, *names: str) -> str | None:
        return next((name for name in names if name in self.parameters), None)


@cache
def _get_pipelines_directory() -> Path:
    spec = PathFinder.find_spec("diffusers")
    assert spec and spec.origin
    return Path(spec.origin).with_name("pipelines")


@cache
def list_pipeline_packages() -> dict[str, str]:
    """Return the subpackage of each pipeline class that diffusers exports."""
    source = (_get_pipelines_directory() / "__init__.py").read_text("utf-8")
    imports = re.findall(r"from \.(\w+)[\w.]* import (\([^)]*|.*)", source)
    return {name: package for package, names in imports for name in re.findall(r"\w+", names)}


@cache
def _read_class_sources(package: str) -> dict[str, str]:
    paths = (_get_pipelines_directory() / package).rglob("pipeline*.py")
    sources = (text for path in paths for text in path.read_text("utf-8").split("\nclass ")[1:])
    return {source.partition("(")[0]: source for source in sources}


def _evaluate_default(node: ast.expr | None) -> Any:
    try:
        return ast.literal_eval(node) if node else REQUIRED
    except ValueError:
        return None


def _parse_parameters(source: str, method: str) -> dict[str, Any]:
    header = re.search(rf"(?ms)^    (def {method}\((?:[^\n]*?|.*?^    )\)[^\n]*:)$", source)
    arguments: Any = ast.parse(f"{header[1] if header else 'def f(self):'} ...").body[0]
    positional, defaults = arguments.args.args[1:], arguments.args.defaults
    defaults = [None] * (len(positional) - len(defaults)) + defaults + arguments.args.kw_defaults
    names = [argument.arg for argument in positional + arguments.args.kwonlyargs]
    return dict(zip(names, map(_evaluate_default, defaults), strict=True))


@cache
def read_signature(name: str) -> PipelineSignature | None:
    """Return None unless diffusers ships a pipeline class with this `name`."""
    package = list_pipeline_packages().get(name)
    if not (source := package and _read_class_sources(package).get(name)):
        return None
    if base := read_signature(re.findall(r"\w+", source[:200])[1]):
        source += base.source
    parameters = (_parse_parameters(source, method) for method in ("__call__", "__init__"))
    return PipelineSignature(name, next(parameters), next(parameters), source)
