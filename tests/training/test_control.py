import pytest
from safetensors.torch import load_file

from kgen.models.catalog import BUILT_IN_DIRECTORY
from training import control


@pytest.mark.usefixtures("without_orthogonalization")
def test_short_training_matches_built_in_controlnet_shapes(home):
    flags = "--scale 0.25 --views 1 --steps 2 --batch 2"
    control.main(["--work", "work", "--output", "net", *flags.split()])
    files = [
        next(directory.glob("*.safetensors"))
        for directory in (home / "net", BUILT_IN_DIRECTORY / "control")
    ]
    trained, shipped = map(load_file, files)
    assert {k: v.shape for k, v in trained.items()} == {k: v.shape for k, v in shipped.items()}
    # This weight is zero-initialized.
    assert trained["controlnet_mid_block.weight"].any()
    assert files[1].stat().st_size < 5_000_000
