"""Detection of a ComfyUI workflow passed as a job, so that the error can identify it."""

import json
from contextlib import suppress

from kgen.errors import InputError

MAX_WRAPPER_DEPTH = 3  # a history entry is {id: {"prompt": [number, id, graph]}}

WORKFLOW_ERROR_MESSAGE = (
    "a ComfyUI workflow, and kgen does not run node graphs; write its prompt and settings as a "
    'batch row, such as {"prompt": "a barn", "seed": 5, "steps": 20, "cfg": 7}'
)


def may_contain_workflow(text: str) -> bool:
    return '"class_type"' in text or '"nodes"' in text


def is_workflow(value: object, depth: int = 0) -> bool:
    """Match the API form and the UI form, alone or inside a request or a history entry."""
    if isinstance(value, dict):
        children = list(value.values())
        if isinstance(value.get("nodes"), list) and value.keys() & {"links", "last_node_id"}:
            return True
        if any(isinstance(node, dict) and "class_type" in node for node in children):
            return True
        # This is a job row; any workflow in it is under an unused key.
        if isinstance(value.get("prompt"), str):
            return False
    elif isinstance(value, list):
        children = value
    else:
        return False
    return depth < MAX_WRAPPER_DEPTH and any(is_workflow(child, depth + 1) for child in children)


def check_not_workflow(text: str, source: object) -> None:
    """Raise InputError, naming `source`, if `text` is the JSON of a workflow."""
    value = None
    if may_contain_workflow(text):
        with suppress(ValueError, RecursionError):
            value = json.loads(text, strict=False)
    if is_workflow(value):
        raise InputError(f"{source} is {WORKFLOW_ERROR_MESSAGE}")
