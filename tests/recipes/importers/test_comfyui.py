import json
from pathlib import Path

import pytest

API_GRAPH = {"6": {"class_type": "CLIPTextEncode", "inputs": {"text": "a barn"}}}
UI_GRAPH = {"last_node_id": 6, "nodes": [{"id": 6, "type": "KSampler"}], "links": []}
HISTORY = {"id": {"prompt": [1, "id", API_GRAPH], "outputs": {}}}


@pytest.mark.parametrize("graph", [API_GRAPH, UI_GRAPH, {"prompt": API_GRAPH}, HISTORY])
def test_error_identifies_workflow(kgen, graph):
    text = json.dumps(graph, indent="\t")
    Path("graph.json").write_text(text, "utf-8-sig")
    Path("rows.txt").write_text(f'{{"prompt": "a"}}\n{json.dumps(graph)}')
    for command in ("batch graph.json", "batch rows.txt", "animate graph.json"):
        assert "ComfyUI workflow" in kgen(f"{command} -m mini --dry-run", code=2).err
    assert "ComfyUI workflow" in kgen("init --from-deforum graph.json", code=2).err
    assert "ComfyUI workflow" in kgen("txt2img --dry-run", text, code=2).err


def test_row_with_prompt_may_contain_workflow(kgen):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "a barn", "workflow": UI_GRAPH}))
    assert kgen("batch rows.jsonl -m mini --dry-run --json").records[0]["prompt"] == "a barn"
