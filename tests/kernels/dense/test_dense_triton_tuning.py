import json

import pytest
import torch
from triton.runtime.errors import OutOfResources

from endoshot.engine.backbones.densenet import each_tuned_tile
from endoshot.kernels.dense.gpu import primitives, tuning
from endoshot.kernels.dense.gpu.launch import recorded
from endoshot.kernels.dense.gpu.tiles import CANDIDATES
from endoshot.kernels.dense.layout import backbone_shapes
from endoshot.kernels.dense.schedule import Schedule
from endoshot.kernels.layout import Layout

LAYERS = (2,)
KEYS = {"conv1x1/4x64", "conv1x1/4x96", "conv1x1_backward/4x64", "conv1x1_backward/4x96"}
KEYS |= {"conv3x3/4x128", "conv3x3_backward/4x128"}


def small_schedule(device, dtype=torch.float16):
    layout, running = map(Layout, backbone_shapes(LAYERS))
    images = torch.zeros(1, 8, 8, 3, dtype=dtype, device=device)
    buffers = [part.zeros(device) + 1 for part in (layout, layout, running)]
    return Schedule(primitives.TritonPrimitives(), LAYERS, images, *buffers), buffers


def fewest_rows(call):
    """A clock by which the tile with the fewest rows wins."""
    with recorded() as launches:
        call()
    return launches[0].options["ROWS"]


def rows_of(tiles):
    return {key: CANDIDATES[key.split("/")[0]][index].rows for key, index in tiles.items()}


@pytest.fixture
def only_conv1x1(monkeypatch):
    monkeypatch.setattr(tuning, "CANDIDATES", {"conv1x1": CANDIDATES["conv1x1"]})


def test_the_fastest_tile_is_chosen_and_then_used(triton_device):
    schedule, buffers = small_schedule(triton_device)
    tiles = json.loads(json.dumps(tuning.tune(schedule, fewest_rows)))
    assert rows_of(tiles) == {key: min(tile.rows for tile in CANDIDATES[key.split("/")[0]]) for key in KEYS}
    assert all((buffer == 1).all() for buffer in buffers)
    schedule.primitives = primitives.TritonPrimitives(tiles)
    with recorded() as launches:
        schedule.forward(training=True)
    assert {launch.options["ROWS"] for launch in launches if "DEPTH" in launch.options} == {32, 64}


def test_copies_with_memory_of_their_own_are_timed_together(triton_device):
    timed = []

    def clock(call):
        with recorded() as launches:
            call()
        timed.append(launches)
        return 1.0

    tuning.tune(small_schedule(triton_device)[0], clock)
    assert len(timed) == sum(map(len, CANDIDATES.values()))  # one layer stands for its block
    for launches in timed:
        assert len({launch.named["x"].data_ptr() for launch in launches}) == tuning.COPIES


def test_small_maps_are_timed_with_the_merging_that_training_gives_them(triton_device, only_conv1x1):
    merging = []

    def clock(call):
        with recorded() as launches:
            call()
        merging.append(launches[0].named["newest"] is not None)
        return 1.0

    tuning.tune(small_schedule(triton_device)[0], clock)
    assert merging == [True] * len(CANDIDATES["conv1x1"])


def test_the_kernel_that_is_compiled_for_its_strides_is_tuned_with_those_of_training(triton_device):
    def builds(call):
        with recorded() as launches:
            call()
        ours = (launch for launch in launches if launch.kernel.__name__ == "_conv3x3_backward")
        names = "x_stride", "dy_stride", "g_stride", "height", "width"
        return {tuple(launch.named[name] for name in names) for launch in ours}

    schedule, timed = small_schedule(triton_device)[0], set()
    tuning.tune(schedule, lambda call: timed.update(builds(call)) or 1.0)
    assert timed == builds(schedule.backward) and len(timed) == 1


def test_whole_passes_are_checked_with_every_tuned_tile():
    tiles = {"conv1x1/4x64": 2, "conv1x1/9x64": 0, "conv1x1/9x96": 0, "conv3x3/4x128": 1}
    assert each_tuned_tile(tiles) == [{"conv1x1": 0, "conv3x3": 1}, {"conv1x1": 2, "conv3x3": 1}]
    assert each_tuned_tile({}) == [{}]


@pytest.mark.parametrize("fault", ["cannot run", "is off by"])
def test_a_tile_that_fails_on_one_shape_is_dropped_for_all(fault, triton_device, monkeypatch, only_conv1x1):
    sound = primitives.conv1x1

    def faulty(x, norm, w, out, stats, tile):
        sound(x, norm, w, out, stats, tile)
        if tile.rows == 32 and x.shape[3] == 96:
            if fault == "cannot run":
                raise OutOfResources(2, 1, "shared memory")
            out *= 1.01

    monkeypatch.setattr(primitives, "conv1x1", faulty)
    with pytest.warns(UserWarning, match=f"conv1x1/4x96: dropped .* {fault}"):
        tiles = tuning.tune(small_schedule(triton_device)[0], fewest_rows)
    assert rows_of(tiles) == {"conv1x1": 128, "conv1x1/4x64": 64, "conv1x1/4x96": 64}


def test_no_working_tile_is_an_error(triton_device, monkeypatch, only_conv1x1):
    monkeypatch.setattr(primitives, "conv1x1", lambda *_: None)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="no tile of conv1x1"):
        tuning.tune(small_schedule(triton_device)[0], fewest_rows)


def test_running_out_of_memory_is_not_blamed_on_a_tile(triton_device, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(primitives, "conv1x1", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        tuning.tune(small_schedule(triton_device)[0], fewest_rows)


def test_fp32_has_nothing_to_tune(triton_device):
    assert tuning.tune(small_schedule(triton_device, torch.float32)[0], fewest_rows) == {}


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*dropped")
def test_tuning_with_the_real_clock():
    assert set(tuning.tune(small_schedule("cuda", torch.bfloat16)[0])) == KEYS
