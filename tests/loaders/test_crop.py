"""A crop gives what the same frames would, had they been saved cropped."""

import json

import numpy as np
import pytest
from pictures import DECODERS, decoded, difference, needs_av, picture, save_video
from PIL import Image
from safetensors import safe_open
from tiny import make_tiny, numbers_of, read_csv, read_matrix

import endoshot
from endoshot.engine.cli import main
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.media.crop import Crop, parse_crop
from endoshot.loaders.media.pillow_decoder import read_picture
from endoshot.loaders.media.video import read_pictures
from endoshot.loaders.source import Source
from endoshot.loaders.tables.classes import read_classes
from endoshot.loaders.tables.frames import join_frames, read_frames


def test_a_crop_as_people_write_it():
    for text in ("top=5% bottom=15%", "Bottom: 15 %, TOP 5%", str(Crop(0, 5, 0, 15))):
        assert parse_crop(text) == Crop(0, 5, 0, 15)
    assert not parse_crop("None")
    for text in ("15%", "bottom=15", "top=0.5%", "top=100%", "left=50% right=50%", "top=1% top=2%", "up=5%"):
        with pytest.raises(InputError, match="--crop must be whole percentages"):
            endoshot.Options(crop=text)


@pytest.mark.parametrize("decoder", DECODERS)
def test_images_are_cropped_upright_and_nothing_of_the_margins_shows(tmp_path, decoder):
    """Of 50 x 30, these edges fall halfway between pixels."""
    inner, framed = picture(0, 39, 24), Image.new("RGB", (50, 30), "white")
    framed.paste(inner, (4, 2))
    inner.save(tmp_path / "inner.png")
    framed.save(tmp_path / "plain.png")
    framed.save(tmp_path / "by pillow.ppm")
    (exif := Image.Exif())[0x0112] = 6
    framed.transpose(Image.Transpose.ROTATE_90).save(
        tmp_path / "turned.jpg", exif=exif, quality=100, subsampling=0
    )
    Image.new("RGB", (1, 1), "red").save(tmp_path / "dot.png")
    crop = Crop(7, 5, 15, 15)
    sources = [Source(tmp_path / name, crop=crop) for name in ("plain.png", "turned.jpg", "by pillow.ppm")]
    sources += [Source(tmp_path / "dot.png", crop=Crop(top=60)), Source(tmp_path / "inner.png")]
    (plain, turned, by_pillow, dot, wanted), _ = decoded(sources, decoder)
    assert np.array_equal(plain, wanted)
    assert difference(turned, wanted) < 1 and difference(by_pillow, wanted) < 1
    assert (dot == (255, 0, 0)).all()
    assert read_picture(sources[0], 100).tobytes() == inner.tobytes()


@needs_av
def test_a_video_s_frames_are_cropped(tmp_path):
    video = save_video(tmp_path / "a.mp4", 3)
    dict(read_pictures(video, [2]))[2].crop((0, 32, 128, 64)).save(tmp_path / "lower.png")
    sources = [Source(video, 2, Crop(top=50)), Source(video, 2), Source(tmp_path / "lower.png")]
    (cropped, whole, wanted), _ = decoded(sources, "pillow")
    assert np.array_equal(cropped, wanted) and difference(whole, wanted) > 10


def test_a_table_has_one_crop(tiny):
    classes = read_classes(tiny.classes)
    whole = read_frames(tiny.frames, classes)
    tiny.edit(lambda rows: [row.update(Crop="bottom=10%") for row in rows])
    with pytest.raises(InputError, match="all frames of a run have one crop"):
        join_frames([whole, read_frames(tiny.frames, classes)])
    for cell, cause in (("", "is none here and bottom=10% above"), ("10", "must be whole percentages")):
        tiny.edit(lambda rows, cell=cell: rows[3].update(Crop=cell))
        with pytest.raises(InputError, match=f"row 5: the crop {cause}"):
            read_frames(tiny.frames, classes)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_run_records_its_crop_and_predicts_with_it(tiny, tmp_path, models, no_report, frozen):
    asked = {"replicates": 1, "epochs": 1} | ({"backbone": models.vit} if frozen else {})
    barred = make_tiny(tmp_path / "barred")
    for path in (barred.folder / "images").iterdir():
        pixels = np.asarray(Image.open(path))
        Image.fromarray(np.concatenate([pixels, 255 - pixels[:14]])).save(path)
    barred.edit(lambda rows: [row.update(crop="bottom=25%") for row in rows])
    wanted = numbers_of(tiny.train(tmp_path / "plain", **asked).folder)
    assert numbers_of(barred.train(tmp_path / "whole", crop="none", **asked).folder) != wanted
    run = barred.train(tmp_path / "run", **asked)  # beside a store of the whole frames
    assert numbers_of(run.folder) == wanted
    stored = json.loads((run.folder / "run.json").read_text())
    assert (stored["format"], stored["crop"]) == (3, "bottom=25%")
    assert run.test_frames().source(0).crop == Crop(bottom=25)
    with pytest.raises(InputError, match="--crop was bottom=25%, now top=5%"):
        barred.train(run.folder, crop="top=5%", **asked)

    paths = [row["path"] for row in read_csv(run.folder / "test-frames.csv")]
    scores = read_matrix(run.replicate("phrases-zscore", 0).scores)
    for data, words in ((barred, []), (tiny, ["--crop", "none"])):
        words += [run.folder, *(data.folder / path for path in paths), "--out", tmp_path / "scores.csv"]
        assert main(["predict", "--threads", "1", *map(str, words)]) == 0
        np.testing.assert_allclose(read_matrix(tmp_path / "scores.csv"), scores, atol=1e-5)
    for data, cell in ((barred, ""), (tiny, "None")):
        table = data.folder / "new.csv"
        table.write_text("path,crop\n" + "".join(f"{path},{cell}\n" for path in paths))
        np.testing.assert_allclose(endoshot.predict(run.folder, table).mean, scores, atol=1e-5)
    endoshot.export(run.folder, tmp_path / "model.safetensors")
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.metadata()["crop"] == "bottom=25%"


def test_features_cannot_be_cropped(tiny, tmp_path, capsys):
    assert main(tiny.words(tmp_path / "run", "--backbone", "f.npy", "--crop", "top=5%")) == 2
    assert "--crop needs frames" in capsys.readouterr().err
