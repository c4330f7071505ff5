import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from chainrule import UserError
from chainrule.config.data import TableFormat
from chainrule.data import Preprocessor, fingerprint, write_split
from chainrule.data.new_rows import prepared_batches
from chainrule.data.pictures import decode

COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}


def paint(folder, names=COLOURS, count=6, size=(10, 8)):
    for name in names:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", size, COLOURS[name.lower()]).save(folder / name / f"{index}.png")


def labels_match_colours(part):
    return np.array_equal(part.x[:, :, 0, 0], np.array(list(COLOURS.values()))[part.y])


def test_a_folder_for_each_class(load, tmp_path):
    paint(tmp_path)
    paint(tmp_path / ".ipynb_checkpoints", ["red"])
    (tmp_path / "empty").mkdir()
    (tmp_path / "red" / "._0.png").write_text("a resource fork")
    (tmp_path / "red" / "notes.txt").write_text("not an image")
    dataset = load("images", path=tmp_path)
    assert (dataset.problem.input_shape, dataset.problem.outputs) == ((3, 8, 10), 3)
    assert labels_match_colours(dataset.train) and labels_match_colours(dataset.test)
    assert "Left out, not images: red/notes.txt" in dataset.notes


def test_a_class_that_a_part_lacks_shifts_nothing(load, tmp_path):
    paint(tmp_path / "train")
    paint(tmp_path / "Validation", ["green", "red"], count=2)
    paint(tmp_path / "test", ["Red"], count=1, size=(30, 30))
    dataset = load("images", path=tmp_path)
    assert (len(dataset.train), dataset.val.y.tolist(), dataset.test.y.tolist()) == (18, [1, 1, 2, 2], [2])
    assert labels_match_colours(dataset.val)
    write_split(dataset, tmp_path / "split.csv")
    assert (tmp_path / "split.csv").read_text().endswith("test/Red/0.png,test\n")


def test_train_can_be_a_class(load, tmp_path):
    paint(tmp_path)
    (tmp_path / "red").rename(tmp_path / "train")
    assert load("images", path=tmp_path).preparation["targets"]["labels"] == [["blue", "green", "train"]]


def test_mixed_sizes_are_resized(load, tmp_path):
    paint(tmp_path, ["blue", "green"])
    paint(tmp_path, ["red"], size=(100, 70))
    assert load("images", path=tmp_path).problem.input_shape == (3, 32, 32)
    assert load("images", path=tmp_path, image_size=[4, 6], channels=1).train.x.shape[1:] == (1, 4, 6)


def test_every_mode_decodes_to_what_it_shows(tmp_path):
    grey = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
    upright = Image.fromarray(grey)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise when shown
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([grey * 0] * 3 + [255 - grey])).save(tmp_path / "ink.png")
    for mode in ("L", "P", "RGB", "LA"):
        upright.convert(mode).save(tmp_path / f"{mode}.png")
    decoded = decode(sorted(tmp_path.iterdir()), (3, 4, 6))
    np.testing.assert_array_equal(decoded, np.broadcast_to(grey, (7, 3, 4, 6)))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_truncated_image_is_named(load, tmp_path, suffix, share):
    paint(tmp_path)
    path = tmp_path / "red" / f"cut.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=f"cut.{suffix} is damaged"):
        load("images", path=tmp_path)


def test_folders_that_cannot_train_get_a_plain_message(load, tmp_path):
    paint(tmp_path, ["red"])
    with pytest.raises(UserError, match="Every row has the same label"):
        load("images", path=tmp_path)
    with pytest.raises(UserError, match="no images in class folders"):
        load("images", path=tmp_path / "red")
    with pytest.raises(UserError, match=r"would need .* Lower data\.image_size"):
        load("images", path=tmp_path, image_size=1_000_000)


def test_relabelling_an_image_changes_the_fingerprint(data_config, tmp_path):
    paint(tmp_path)
    before = fingerprint(data_config("images", path=tmp_path))
    (tmp_path / "green" / "5.png").rename(tmp_path / "red" / "-.png")
    assert fingerprint(data_config("images", path=tmp_path)) != before


def test_parts_without_classes_are_not_taken_for_classes(load, tmp_path):
    paint(tmp_path, ["red", "green"])
    (tmp_path / "red").rename(tmp_path / "train")
    (tmp_path / "green").rename(tmp_path / "test")
    with pytest.raises(UserError, match="lie directly in test, train"):
        load("images", path=tmp_path)


def test_a_second_folder_for_one_part_is_named(load, tmp_path):
    for part in ("train", "val", "validation"):
        paint(tmp_path / part, count=2)
    assert "Left out, beside the train folder: val" in load("images", path=tmp_path).notes


@pytest.mark.parametrize("value", [np.float32(0.4), np.int32(-500), np.int32(70_000)])
def test_measurements_are_not_clipped_to_pixels(tmp_path, value):
    Image.fromarray(np.full((4, 4), value)).save(tmp_path / "depth.tif")
    with pytest.raises(UserError, match=r"depth\.tif holds measurements"):
        decode([tmp_path / "depth.tif"], (1, 4, 4))


def stripes(folder, pixels_of):
    for turns, name in enumerate(["flat", "upright"]):
        (folder / name).mkdir(parents=True)
        for index in range(8):
            levels = np.full((20, 20), index)
            levels[8:12] = 200
            Image.fromarray(pixels_of(np.rot90(levels, turns))).save(folder / name / f"{index}.png")
    return folder


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (16, 0), (1, 29_000), (256, 0)])
def test_pixels_of_16_bits_keep_their_contrast(load, tmp_path, gain, offset):
    def deep(levels):
        pixels = (levels * gain + offset).astype("u2")
        pixels[0, 0] = 65_535  # a hot pixel
        return pixels

    plain = load("images", path=stripes(tmp_path / "plain", lambda levels: levels.astype("u1")))
    dataset = load("images", path=stripes(tmp_path / "deep", deep))
    np.testing.assert_array_equal(dataset.train.x[..., 1:], plain.train.x[..., 1:])
    assert bool(dataset.fixes) == (gain != 256)
    features, path = (
        Preprocessor.from_plain(dataset.preparation).features,
        tmp_path / "deep" / dataset.train.files[0],
    )
    (((x,), _),) = prepared_batches(path, [features], TableFormat(), (), [])
    np.testing.assert_array_equal(x[0], dataset.train.x[0])


def deep_png(pixels):
    """Pillow writes no 16-bit colour, so these two follow the formats' specifications."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, 2 if channels == 3 else 6, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    )


def deep_tiff(pixels, order, deflate=False):
    strip, (height, width, _) = pixels.astype(f"{order}u2").tobytes(), pixels.shape
    strip = zlib.compress(strip) if deflate else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 8, 277: 3}
    tags |= {278: height, 279: len(strip)}
    entries = b"".join(struct.pack(f"{order}HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return header + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("suffix", "encode"),
    [
        ("png", deep_png),
        ("png", lambda pixels: deep_png(np.dstack([pixels, np.full(pixels.shape[:2], 65_535)]))),
        ("tif", lambda pixels: deep_tiff(pixels, "<")),
        ("tif", lambda pixels: deep_tiff(pixels, ">")),
        ("tif", lambda pixels: deep_tiff(pixels, ">", deflate=True)),
    ],
)
def test_colours_of_16_bits_keep_their_contrast(load, tmp_path, suffix, encode):
    levels = np.random.default_rng(0).integers(0, 256, (12, 8, 10, 3))
    for index, pixels in enumerate(levels):
        (folder := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        (folder / f"{index}.{suffix}").write_bytes(encode(pixels * 4))  # from a 10-bit camera
    dataset = load("images", path=tmp_path)
    expected = levels[[int(Path(name).stem) for name in dataset.train.files]]
    np.testing.assert_array_equal(dataset.train.x, expected.transpose(0, 3, 1, 2))
    assert dataset.fixes == {"blank_images"}


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_stays_visible(load, tmp_path, ink):
    folder = stripes(
        tmp_path, lambda levels: np.dstack([levels * 0 + ink, 255 * (levels == 200)]).astype("u1")
    )
    x = load("images", path=folder).train.x
    assert (x == ink).mean() == pytest.approx(0.2) and (x == 255 - ink).mean() == pytest.approx(0.8)


def test_images_that_all_decode_alike_are_refused(load, tmp_path):
    with pytest.raises(UserError, match="decode to the same pixels"):
        load("images", path=stripes(tmp_path, lambda levels: levels.astype("u1") * 0))


@pytest.mark.parametrize(
    "names",
    [("seg_train/seg_train", "seg_test/seg_test"), ("Training Set", "TestSet"), ("train2017", "holdout")],
)
def test_parts_may_have_other_names(load, tmp_path, names):
    paint(tmp_path / names[0])
    paint(tmp_path / names[1], count=2)
    dataset = load("images", path=tmp_path)
    assert (dataset.preparation["targets"]["labels"], len(dataset.test)) == ([list(COLOURS)], 6)


def test_folders_that_may_be_parts_or_classes_are_not_guessed(load, tmp_path):
    paint(tmp_path / "lernen")
    paint(tmp_path / "pruefen")
    with pytest.raises(UserError, match=r"each hold blue, green, red.*data\.val_path"):
        load("images", path=tmp_path)
    assert load("images", path=tmp_path, task="classification").problem.outputs == 2


def test_an_unlabelled_part_is_no_class(load, tmp_path):
    paint(tmp_path / "train")
    paint(tmp_path / "val", ["red"])
    (tmp_path / "val" / "red").rename(tmp_path / "val" / "images")
    with pytest.raises(UserError, match=r"No val image is of a class .* lie in images"):
        load("images", path=tmp_path)


def test_all_damaged_images_are_named_at_once_and_a_pipe_is_passed_over(load, tmp_path):
    paint(tmp_path)
    os.mkfifo(tmp_path / "red" / "pipe.png")
    assert "Left out, not images: red/pipe.png" in load("images", path=tmp_path).notes
    for name in ("blue/1.png", "blue/4.png", "red/0.png"):
        (tmp_path / name).write_bytes(b"")
    with pytest.raises(UserError, match=r"3 files are damaged.*blue/1\.png.*blue/4\.png.*red/0\.png"):
        load("images", path=tmp_path)
