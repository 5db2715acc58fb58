"""Rendering of single-file HTML pages with inline scripts and styles, for offline use."""

import base64
from pathlib import Path
from typing import Any

from kgen.core.atomic import convert_write_errors, create_partial_path, rename_atomically


def render_page(destination: Path, template: Path, **values: Any) -> None:
    """Render a Jinja template, which may include files from its directory and `common.css`."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    stream = environment.get_template(template.name).stream(values)
    stream.dump(str(destination), "utf-8", errors="replace")


def write_page(path: Path, template: Path, replace: bool, **values: Any) -> Path:
    with convert_write_errors(path), create_partial_path(path) as partial_path:
        render_page(partial_path, template, **values)
        return rename_atomically(partial_path, path, replace)


def encode_data_url(content: bytes, mime_type: str) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"
