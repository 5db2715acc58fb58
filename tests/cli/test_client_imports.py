"""With a worker, imports are most of a command's time, so each new one must be a decision."""

import json
import subprocess
import sys

# A package that only some commands need is imported inside the function that uses it.
CLIENT_PACKAGES = {
    *("kgen", "typer", "pydantic", "pydantic_core", "annotated_types", "annotated_doc"),
    *("typing_extensions", "typing_inspection", "shellingham", "PIL", "pillow_heif"),
    *("platformdirs", "psutil", "simpleeval", "yaml"),
}
OTHER_COMMANDS_MODULES = (
    *("kgen.animate", "kgen.video", "kgen.batch", "kgen.compare", "kgen.curate", "kgen.train"),
    *("kgen.runtime.video_runner", "kgen.media.video_writer", "kgen.tasks.animate"),
    "kgen.cli.commands.video",
)
LIST_IMPORTS_SCRIPT = """
import json, sys
initial_modules = set(sys.modules)
from kgen.cli import main

def run_and_list_imports(arguments, run_command=main.run_command):
    exit_code = run_command(arguments)
    imported = {name for name, module in sys.modules.items() if getattr(module, "__file__", None)}
    print(json.dumps(sorted(imported - initial_modules)), flush=True)
    return exit_code

main.run_command = run_and_list_imports
main.main()
"""


def list_imports(command_line):
    command = [sys.executable, "-c", LIST_IMPORTS_SCRIPT, *command_line.split()]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def get_packages(modules):
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    return {name for name in packages if not name.startswith("_")}


def test_worker_client_imports_only_what_an_image_command_needs(in_process_worker, photo):
    for command in ("txt2img lake --size 32x32", "img2img photo.png lake"):
        modules = list_imports(f"{command} -m mini --steps 2 -q")
        assert get_packages(modules) <= CLIENT_PACKAGES
        assert [name for name in modules if name.startswith(OTHER_COMMANDS_MODULES)] == []


def test_single_job_skips_optional_packages_that_stay_importable():
    command_line = "txt2img lake -m mini --steps 1 --size 16x16 -q"
    script = LIST_IMPORTS_SCRIPT.replace("    return exit", "    import peft\n    return exit")
    command = [sys.executable, "-c", script, *command_line.split()]
    completed_process = subprocess.run(command, capture_output=True, text=True)
    assert (completed_process.returncode, completed_process.stderr) == (0, "")
    packages = get_packages(json.loads(completed_process.stdout.splitlines()[-1]))
    assert "torch" in packages and not packages & {"peft", "torchao", "torchvision", "scipy"}
