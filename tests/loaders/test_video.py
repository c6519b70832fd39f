import copy

import numpy as np
import pytest
from field_video import save_fields
from pictures import DECODERS, decoded, difference, picture, save_pictures, save_video, shown_number

import endoshot
from endoshot.engine.inference.sources import list_files, list_sources
from endoshot.loaders import source as source_module
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.decode import unreadable_reason
from endoshot.loaders.media import video
from endoshot.loaders.media.pillow_decoder import read_picture
from endoshot.loaders.media.resize import resize
from endoshot.loaders.media.video import frame_times, probe_video, read_pictures
from endoshot.loaders.source import Source

av = pytest.importorskip("av")
KINDS = [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4"), ("a.mpg", "mpeg2video")]


def read_video(path, size, wanted=None):
    """Without `wanted`, all frames up to the end."""
    try:
        for number, shown in read_pictures(path, range(10_000) if wanted is None else wanted):
            yield number, resize(shown, size)
    except InputError as error:
        if wanted is not None or video.PAST_THE_END not in str(error):
            raise


def test_an_unreadable_file_s_error_can_leave_a_worker_process(tmp_path):
    with pytest.raises(InputError) as raised:
        probe_video(tmp_path / "a.mp4")
    assert (
        str(copy.copy(raised.value)) == f"{tmp_path / 'a.mp4'}: the file is missing"
    )  # by pickle's protocol


def numbers(path, wanted=None):
    return [(number, shown_number(frame)) for number, frame in read_video(path, 32, wanted)]


@pytest.mark.parametrize(("name", "codec"), KINDS)
def test_frames_are_exact_with_b_frames(tmp_path, name, codec):
    path = save_video(tmp_path / name, 40, codec)
    with av.open(str(path)) as container:
        assert av.video.frame.PictureType.B in [frame.pict_type for frame in container.decode(video=0)]
    assert numbers(path) == [(number, number) for number in range(40)]
    assert numbers(path, [39, 0, 13, 14]) == [(0, 0), (13, 13), (14, 14), (39, 39)]
    assert numbers(path, []) == []
    assert probe_video(path) == (40, 25.0)


@pytest.mark.parametrize(("name", "codec"), KINDS)
def test_sound_that_outlasts_the_picture_is_no_damage(tmp_path, name, codec):
    path = save_video(tmp_path / name, 40, codec, sound_seconds=3)
    assert numbers(path) == [(number, number) for number in range(40)]


@pytest.mark.parametrize(("name", "codec"), KINDS[:3])
def test_frames_are_counted_not_timed(tmp_path, name, codec):
    path = save_video(tmp_path / name, 20, codec, times=[number * number + 7 for number in range(20)])
    assert numbers(path, [3, 19]) == [(3, 3), (19, 19)]
    assert probe_video(path).frames == 20


def test_frames_that_an_edit_list_hides_have_no_number(tmp_path):
    path = save_video(tmp_path / "a.mp4", 20, times=range(-5, 15))
    assert numbers(path) == [(number, number + 5) for number in range(15)]
    assert probe_video(path).frames == 15


def test_tags_that_are_not_utf_8_do_no_harm(tmp_path):
    path = save_video(tmp_path / "a.avi", 5, "mpeg4")
    content = path.read_bytes()
    assert b"Lavf" in content
    path.write_bytes(content.replace(b"Lavf", "Göße".encode("latin-1")))
    assert numbers(path) == [(number, number) for number in range(5)]


def test_a_rotated_video_is_read_upright(tmp_path):
    [(_, plain)] = read_video(save_video(tmp_path / "a.mp4", 3), 32, [2])
    [(_, turned)] = read_video(save_video(tmp_path / "b.mp4", 3, rotation=90), 32, [2])
    assert difference(turned, np.rot90(plain)) < 0.5


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirror", [{}, {"hflip": True}, {"vflip": True}])
def test_every_display_matrix_gives_the_picture_as_shown(tmp_path, degrees, mirror):
    path, pixels = tmp_path / "a.mp4", np.asarray(picture(0, 64, 48))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", 25, {"crf": "0"}, width=64, height=48, pix_fmt="rgb24")
        stream.set_display_rotation(degrees, **mirror)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)) + stream.encode())
    shown = np.rot90(pixels, degrees // 90)  # FFmpeg turns first, and then mirrors
    shown = np.fliplr(shown) if "hflip" in mirror else np.flipud(shown) if mirror else shown
    [(_, read)] = read_pictures(path, [0])
    assert np.array_equal(read, shown)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.MTS", "libx264"),
        ("a.ts", "mpeg2video"),
        ("a.wmv", "wmv2"),
        ("a.VOB", "mpeg2video"),
        ("a.flv", "libx264"),
        ("a.nut", "mpeg4"),
    ],
)
def test_other_containers_are_scored_by_ending_or_by_content(tmp_path, name, codec, capsys):
    path = save_video(tmp_path / name, 10, codec, b_frames=0 if codec == "wmv2" else 2)
    (tmp_path / "notes.txt").touch()
    assert numbers(path) == [(number, number) for number in range(10)]
    assert list_sources(*list_files(tmp_path), 1) == [Source(path, number) for number in range(10)]
    assert "Passing over 1 file(s)" in capsys.readouterr().err
    assert len(list_sources(path.rename(tmp_path / "recording.001"), 1)) == 10


def later_part(path, name, start):
    """The packets from number `start` on, copied as a recorder or a cutting tool does."""
    with av.open(str(path)) as source, av.open(str(path.with_name(name)), "w") as part:
        stream = part.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        keys = [place for place, packet in enumerate(packets) if packet.is_keyframe]
        for packet in packets[keys[1] + start :]:
            packet.stream = stream
            part.mux(packet)
    return path.with_name(name)


@pytest.mark.parametrize(
    ("whole", "codec", "name", "start"),
    [
        ("a.mkv", "mpeg2video", "b.mpg", 0),
        ("a.mkv", "mpeg2video", "b.ts", 0),
        ("a.mkv", "libx264", "b.mkv", -4),
    ],
)
def test_a_cut_recording_has_the_frames_that_decode_and_says_what_is_lost(
    tmp_path, whole, codec, name, start
):
    path = later_part(save_video(tmp_path / whole, 40, codec), name, start)
    with av.open(str(path)) as container:
        assert sum(1 for packet in container.demux(video=0) if packet.size) > 28
    assert probe_video(path).frames == 28
    assert numbers(path) == [(number, number + 12) for number in range(28)]
    assert "at its start cannot be decoded" in decoded([Source(path, 27)], "pillow")[1][0]
    (tmp_path / "f.csv").write_text(f"path,frame,labels,split\n{name},27,a,train\n{name},28,a,test\n")
    (tmp_path / "c.csv").write_text("name,group\na,seen\n")
    checked = endoshot.check(tmp_path / "f.csv", tmp_path / "c.csv")
    assert "row 3" in checked.problems[0] and "has only 28 frames" in checked.problems[0]
    assert "at its start cannot be decoded" in checked.warnings[-1]


def test_transport_streams_may_be_joined_and_cut_but_lose_nothing_inside(tmp_path):
    path = save_video(tmp_path / "a.ts", 40, "mpeg2video")
    content = path.read_bytes()
    with av.open(str(path)) as container:
        packets = [(p.pos, p.size, p.pts == p.dts) for p in container.demux(video=0) if p.size]
    path.write_bytes(content * 2)
    assert numbers(path) == [(number, number % 40) for number in range(80)]
    position = max(packets[20:30], key=lambda packet: packet[1])[0]
    path.write_bytes(content[: position + 2 * 188])
    assert probe_video(path).frames == [start for start, _, _ in packets].index(position) + 1
    lost = next(place for place in range(15, 30) if packets[place][2])  # a B-frame, which no other needs
    path.write_bytes(content[: packets[lost][0]] + content[packets[lost + 1][0] :])
    with pytest.raises(InputError, match="damaged"):
        for number, frame in read_video(path, 32):
            assert shown_number(frame) == number


def test_joined_parts_with_different_tracks_are_not_read_in_part(tmp_path):
    parts = [
        save_video(tmp_path / f"{n}.ts", 20, sound_seconds=1, mpegts_start_pid=n) for n in ("256", "500")
    ]
    (path := tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    with pytest.raises(InputError, match="joins recordings with different video tracks"):
        probe_video(path)


def test_a_pause_between_joined_parts_is_no_damage(tmp_path):
    parts = [save_video(tmp_path / f"{start}.ts", 10, times=range(start, start + 10)) for start in (5, 500)]
    (path := tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    [frame], [notice] = decoded([Source(path, 19)], "pillow")
    assert shown_number(frame) == 9 and "clock jumps by 19.40 s" in notice


def test_the_largest_track_is_read_and_not_a_preview(tmp_path):
    with av.open(str(tmp_path / "a.nut"), "w") as container:
        streams = {side: container.add_stream("ffv1", 25, width=side, height=side) for side in (16, 32)}
        for side, stream in streams.items():
            for _ in range(side // 8):
                container.mux(stream.encode(av.VideoFrame(side, side)))
    assert probe_video(tmp_path / "a.nut").frames == 4


def test_two_coded_fields_are_one_frame(tmp_path):
    path = save_fields(tmp_path / "a.mkv", 20)
    with av.open(str(path)) as container:
        assert sum(1 for packet in container.demux(video=0) if packet.size) == 40
    assert probe_video(path) == (20, 25.0)
    greys = [int(frame.mean()) for _, frame in read_video(path, 8)]
    assert len(greys) == 20 and greys == sorted(set(greys))


def test_a_frame_equals_the_image_extracted_from_it(tmp_path):
    frame = Source(save_video(tmp_path / "a.mp4"), 17)
    read_picture(frame, 1000).save(tmp_path / "17.png")
    assert np.array_equal(*decoded([frame, Source(tmp_path / "17.png")], "pillow")[0])
    assert read_picture(frame, 64).size == (64, 32)


@pytest.mark.parametrize("decoder", DECODERS)
def test_rows_in_any_order_take_one_pass_per_video(tmp_path, monkeypatch, decoder):
    first, second = save_video(tmp_path / "a.mp4"), save_video(tmp_path / "b:c.mp4", 10)
    opened = []
    open_video = video._open
    monkeypatch.setattr(video, "_open", lambda path: opened.append(path) or open_video(path))
    rows = [Source(first, 30), Source(second, 9), Source(first, 0), Source(second, 10), Source(first, 30)]
    results, _ = decoded([*rows, *save_pictures(tmp_path, 1)], decoder)
    assert [shown_number(results[row]) for row in (0, 1, 2, 4)] == [30, 9, 0, 30]
    assert results[3] == "the video has only 10 frames, numbered from 0"
    assert opened == [first, second]
    assert [unreadable_reason(row) for row in rows] == [None, None, None, results[3], None]


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mp4", {}), ("a.mkv", {})]
)
def test_a_truncated_video_is_refused_and_shifts_no_frame(tmp_path, name, options):
    path = save_video(tmp_path / name, 100, **options)
    content = path.read_bytes()
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux(video=0) if packet.size]
    for length in [starts[50] + 5, *starts[50:55]]:
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=f"{name}.*truncated"):
            for number, frame in read_video(path, 32):
                assert shown_number(frame) == number
        assert "truncated" in unreadable_reason(Source(path, 99))


@pytest.mark.parametrize(("name", "codec"), KINDS[:3])
def test_damage_inside_a_video_shifts_no_frame(tmp_path, name, codec):
    path = save_video(tmp_path / name, 100, codec)
    content = path.read_bytes()
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux(video=0) if packet.size]
    for packet in range(48, 54):
        start, end = starts[packet] - 8, starts[packet + 1] - 8
        path.write_bytes(content[:start] + bytes(end - start) + content[end:])
        with pytest.raises(InputError, match="damaged"):
            for number, frame in read_video(path, 32):
                assert shown_number(frame) == number


def test_files_that_are_no_usable_video(tmp_path, monkeypatch):
    save_video(tmp_path / "large.mp4", 2)
    monkeypatch.setattr(source_module, "MAX_PIXELS", 128 * 64 - 1)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile large.mp4\n")
    causes = {"gone.mp4": "missing", "empty.mp4": "empty", "list.mp4": "not a video", "large.mp4": "limit"}
    for name, cause in causes.items():
        source = Source(tmp_path / name, 0)
        assert cause in decoded([source], "pillow")[0][0]
        assert cause in unreadable_reason(source)


def test_the_real_clip(real_data):
    path = real_data / "video/clip.mp4"
    assert probe_video(path) == (200, 25.0)
    assert [number for number, _ in read_video(path, 32, range(0, 200, 25))] == list(range(0, 200, 25))


def test_two_fields_with_one_timestamp_are_one_frame_s_time(tmp_path):
    times = frame_times(save_fields(tmp_path / "a.mkv", 20, one_time=True))
    assert times.tolist() == pytest.approx(np.arange(20) / 25)


@pytest.mark.parametrize("second_start", [0, 88, 100, 90_000])
@pytest.mark.parametrize(("ending", "codec"), [("ts", "libx264"), ("mpg", "mpeg2video")])
def test_time_runs_on_across_the_joint_of_two_recordings(tmp_path, second_start, ending, codec):
    parts = [
        save_video(tmp_path / f"{start}.{ending}", 75, codec, range(start, start + 75)).read_bytes()
        for start in (100, second_start)
    ]
    (path := tmp_path / f"joined.{ending}").write_bytes(b"".join(parts))
    notices = []
    assert probe_video(path, notices.append) == (150, 25)
    assert second_start < 90_000 or "its clock skips" in notices[-1]
    assert frame_times(path) == pytest.approx(np.arange(150) / 25)


def test_a_pause_keeps_its_length_in_a_recording_that_was_cut(tmp_path):
    times = np.r_[:60, 110:150]
    path = save_video(tmp_path / "a.ts", 100, times=times.tolist())
    with av.open(str(path)) as container:
        start = [packet.pos for packet in container.demux(video=0)][9]
    path.write_bytes(path.read_bytes()[start:])
    shown = times[[number for _, number in numbers(path)]]
    assert len(shown) < 91 and frame_times(path) == pytest.approx((shown - shown[0]) / 25)


def test_a_raw_stream_has_its_own_rate(tmp_path):
    assert frame_times(save_video(tmp_path / "a.h264", 20, rate=50)) == pytest.approx(np.arange(20) / 50)


@pytest.mark.parametrize("name", ["a.mkv", "a.ts"])
def test_seconds_are_a_player_s_if_the_picture_starts_after_the_sound(tmp_path, name):
    path = save_video(tmp_path / name, 25, times=range(50, 75), sound_seconds=3)
    assert frame_times(path) == pytest.approx(2 + np.arange(25) / 25, abs=0.03)


def test_a_slow_avi_starts_at_second_0(tmp_path):
    assert frame_times(save_video(tmp_path / "a.avi", 9, "mpeg4", rate=1)).tolist() == list(range(9))
