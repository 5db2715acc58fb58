"""Commands that generate images."""

from kgen.cli.image_options import OptionalPrompt, Txt2ImgOptions
from kgen.cli.option_groups import CommandGroup
from kgen.cli.options import (
    CommonOptions,
    ImageArgument,
    ImageOptions,
    MaskOptions,
    OutpaintOptions,
    OutputOptions,
    Prompt,
    RuntimeOptions,
    ScaleOptions,
    SizeOptions,
    StrengthOptions,
)
from kgen.cli.selection_options import SelectOptions

commands = CommandGroup()


@commands.add
def txt2img(
    prompt: Prompt,
    txt2img_options: Txt2ImgOptions,
    common_options: CommonOptions,
    size_options: SizeOptions,
    image_options: ImageOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
) -> None:
    """Generate an image from a prompt.

    \b
    kgen txt2img "a lighthouse at dusk" --aspect 16:9 --count 4 -o shots/
    kgen txt2img "snowy peaks at night" -m mini -s 7 -o - | ffplay -
    """
    from kgen.cli.runner import run_prompt_task

    run_prompt_task(
        "txt2img",
        None,
        prompt,
        output_options,
        runtime_options,
        txt2img_options,
        common_options,
        size_options,
        image_options,
    )


def _add_img2img_command(name: str, summary: str, example: str) -> None:
    def command(
        image: ImageArgument,
        prompt: OptionalPrompt = None,
        *,
        scale_options: ScaleOptions,
        common_options: CommonOptions,
        size_options: SizeOptions,
        strength_options: StrengthOptions,
        image_options: ImageOptions,
        output_options: OutputOptions,
        runtime_options: RuntimeOptions,
    ) -> None:
        from kgen.cli.runner import run_prompt_task

        groups = scale_options, common_options, size_options, strength_options, image_options
        run_prompt_task(name, image, prompt, output_options, runtime_options, *groups)

    commands.add(command, name, f"{summary}\n\nkgen {name} {example}")


_add_img2img_command("img2img", "Transform an image (sdxl, strength 0.6).", 'sketch.png "a castle"')
_add_img2img_command("refine", "Add fine detail (sdxl-refiner, strength 0.2).", "fox.png --scale 2")


@commands.add
def edit(
    image: ImageArgument,
    prompt: Prompt,
    common_options: CommonOptions,
    size_options: SizeOptions,
    image_options: ImageOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
) -> None:
    """Edit an image by an instruction (flux2-klein).

    \b
    kgen edit street.jpg "make it winter"
    kgen edit room.jpg "add the chair from image 2" --reference chair.jpg
    """
    from kgen.cli.runner import run_prompt_task

    run_prompt_task(
        "edit",
        image,
        prompt,
        output_options,
        runtime_options,
        common_options,
        size_options,
        image_options,
    )


@commands.add
def inpaint(
    image: ImageArgument,
    prompt: Prompt,
    mask_options: MaskOptions,
    select_options: SelectOptions,
    common_options: CommonOptions,
    strength_options: StrengthOptions,
    image_options: ImageOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
) -> None:
    """Regenerate the masked part of an image.

    \b
    kgen inpaint street.jpg "an empty pavement" --mask car.png
    kgen inpaint group.png "a detailed face" --select face --strength 0.4
    """
    from kgen.cli.runner import run_prompt_task

    groups = mask_options, select_options, common_options, strength_options, image_options
    run_prompt_task("inpaint", image, prompt, output_options, runtime_options, *groups)


@commands.add
def outpaint(
    image: ImageArgument,
    prompt: Prompt,
    outpaint_options: OutpaintOptions,
    common_options: CommonOptions,
    strength_options: StrengthOptions,
    image_options: ImageOptions,
    output_options: OutputOptions,
    runtime_options: RuntimeOptions,
) -> None:
    """Extend an image past its edges.

    kgen outpaint beach.jpg "a long sandy beach" --aspect 21:9
    """
    from kgen.cli.runner import run_prompt_task

    groups = outpaint_options, common_options, strength_options, image_options
    run_prompt_task("outpaint", image, prompt, output_options, runtime_options, *groups)
