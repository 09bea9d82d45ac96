"""The synchronizer with messages that are late, repeated, missing or stamped by another clock."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cunls_ros.sensors.diagnostics import Diagnostics
from cunls_ros.sensors.synchronizer import Synchronizer
from cunls_ros.sensors.timestamps import TimeJump
from cunls_ros.settings import Settings

MS, ORIGIN_MS, STATIC_SAMPLE = 1_000_000, 5_000_000, (0, 0, 0, 0, 0, 9.81)


class SyncHarness:
    """Delivers (arrival in ms, stream, stamp in ms) on a simulated clock, and pops frames as the node does."""

    def __init__(self, secondary_stream=None, **parameters):
        self.now_ms, self.log, self.frames, self.jumps, self.imu = 0, [], [], [], []
        self.diagnostics = Diagnostics(self.log.append, lambda: self.now_ms / 1e3)
        self.synchronizer = Synchronizer(Settings(**parameters).get_synchronizer_config(), self.diagnostics)
        self.synchronizer.select_secondary_streams(*filter(None, [secondary_stream]))

    def deliver(self, stream, stamp_ms):
        stamp_ns = 0 if stamp_ms is None else round((ORIGIN_MS + stamp_ms) * MS)
        if stream == "imu":
            self.synchronizer.add_imu(stamp_ns, STATIC_SAMPLE)
        elif stream == "frame":
            self.synchronizer.add_frame(stamp_ns, stamp_ms)
        elif stream:
            self.synchronizer.add_secondary(stream, stamp_ns, stamp_ms)

    def pop_outputs(self):
        if jump := self.synchronizer.pop_jump():
            self.jumps.append(jump)
        while frame := self.synchronizer.pop_frame():
            is_covered = self.synchronizer.last_imu_ns >= frame.stamp_ns
            secondary = next(iter(frame.secondaries.values()), None)
            self.frames.append((frame.data, secondary, is_covered, self.now_ms - frame.arrival_s * 1e3))
            self.record_imu(frame.imu)
        self.record_imu(self.synchronizer.pop_imu())

    def record_imu(self, imu):
        if imu:
            self.imu += (imu.stamps_ns // MS - ORIGIN_MS).tolist()

    def play(self, *streams):
        events = sorted((event for stream in streams for event in stream), key=lambda event: event[0])
        for self.now_ms, stream, stamp_ms in [*events, (events[-1][0] + 300, None, 0)]:
            self.deliver(stream, stamp_ms)
            self.pop_outputs()
        self.stamps, self.secondaries, self.covered_flags, self.waits_ms = map(list, zip(*self.frames, strict=True))
        return self

    def find_log_lines(self, text):
        return [line for line in self.log if text in line]


def make_events(name, begin, end, delay_ms=0, offset_ms=0):
    return [(ms + delay_ms, name, ms + offset_ms) for ms in range(begin, end, 5 if name == "imu" else 50)]


def test_synchronizer_adds_no_latency_or_warning_on_regular_streams():
    harness = SyncHarness("right").play(
        make_events("imu", 0, 2000), make_events("right", 0, 2000), make_events("frame", 0, 2000)
    )
    assert harness.stamps == harness.secondaries == list(range(0, 2000, 50))
    assert harness.imu == list(range(0, 2000, 5))
    assert max(harness.waits_ms) < 1e-6
    assert harness.log == harness.jumps == []


def test_synchronizer_waits_for_late_imu():
    harness = SyncHarness().play(make_events("frame", 0, 2000), make_events("imu", 0, 2000, delay_ms=50))
    assert len(harness.stamps) == 40
    assert all(harness.covered_flags)
    assert harness.log == []


def test_synchronizer_keeps_frames_before_first_imu_sample():
    harness = SyncHarness().play(make_events("frame", 0, 1000), make_events("imu", 400, 1000))
    assert harness.stamps == list(range(0, 1000, 50))
    assert max(harness.waits_ms) <= 200


@pytest.mark.parametrize("resumes_ms", [1200, 3000, None])
def test_synchronizer_keeps_frames_and_waits_once_in_imu_gap(resumes_ms):
    imu = make_events("imu", 0, 1000) + (make_events("imu", resumes_ms, 4000) if resumes_ms else [])
    harness = SyncHarness().play(imu, make_events("frame", 0, 4000))
    assert harness.stamps == list(range(0, 4000, 50))
    assert len(harness.imu) == len(imu)
    assert all(
        wait_ms <= 10 for ms, wait_ms in zip(harness.stamps, harness.waits_ms, strict=True) if not 1000 <= ms <= 1200
    )
    assert harness.jumps == []
    assert len(harness.find_log_lines("no IMU samples")) == (resumes_ms != 1200)


@pytest.mark.parametrize("pause_ms", [3000, 60_000])
def test_synchronizer_confirms_first_frame_after_gap_by_imu(pause_ms):
    frames = [*make_events("frame", 0, 500), (pause_ms, "frame", pause_ms)]
    harness = SyncHarness().play(make_events("imu", 0, pause_ms + 20, delay_ms=10), frames)
    assert harness.stamps[-1] == pause_ms
    assert harness.waits_ms[-1] == pytest.approx(10)
    assert harness.jumps == []


@pytest.mark.parametrize("name", ["frame", "imu"])
@pytest.mark.parametrize("stamp_ms", [None, 500, 400, -3000, 1400, 1e9], ids=str)
def test_synchronizer_drops_and_counts_single_invalid_stamp(name, stamp_ms):
    harness = SyncHarness().play(make_events("imu", 0, 2000), make_events("frame", 0, 2000), [(501, name, stamp_ms)])
    assert harness.stamps == list(range(0, 2000, 50))
    assert harness.imu == list(range(0, 2000, 5))
    assert harness.diagnostics.counts["dropped frames" if name == "frame" else "dropped IMU samples"] == 1
    assert harness.jumps == []


@pytest.mark.parametrize(("offset_ms", "jump"), [(-1000, TimeJump.BACKWARD), (3_600_000, TimeJump.FORWARD)])
@pytest.mark.parametrize("frames_late_ms", [0, 40])
def test_synchronizer_reports_time_jump_and_keeps_new_frames(offset_ms, jump, frames_late_ms):
    before = make_events("imu", 0, 1000) + make_events("frame", 0, 1000, frames_late_ms)
    after = make_events("imu", 1000, 2000, offset_ms=offset_ms) + make_events(
        "frame", 1000, 2000, frames_late_ms, offset_ms
    )
    harness = SyncHarness().play(before, after)
    assert set(harness.jumps) == {jump}
    assert harness.stamps[-20:] == [ms + offset_ms for ms in range(1000, 2000, 50)]
    assert all(harness.covered_flags)


@pytest.mark.parametrize(("offset_ms", "text_fragment"), [(-37_000, "s behind"), (37_000, "s ahead of")])
def test_synchronizer_reports_clock_offset(offset_ms, text_fragment):
    harness = SyncHarness(imu_buffer_size=100).play(
        make_events("imu", 0, 3000, offset_ms=offset_ms), make_events("frame", 0, 3000)
    )
    (line,) = harness.find_log_lines(text_fragment)
    assert float(line.split()[4]) == pytest.approx(37, abs=0.02)
    assert len(harness.stamps) == 60
    harness.synchronizer.rewind_imu()
    assert len(harness.synchronizer.pop_imu()) == 100


@pytest.mark.parametrize("late_ms", [-20, 20])
def test_synchronizer_pairs_images_1_ms_apart_and_passes_unpaired_image(late_ms):
    right = [event for event in make_events("right", 0, 1000, late_ms, offset_ms=1) if event[2] != 501]
    harness = SyncHarness("right", use_imu=False).play(make_events("frame", 0, 1000), right)
    assert harness.secondaries == [None if ms == 500 else ms + 1 for ms in range(0, 1000, 50)]
    assert harness.log == []


def test_synchronizer_discards_pending_frame():
    harness = SyncHarness(use_imu=False).play(make_events("frame", 0, 200), [(2000, "frame", 2000)])
    harness.synchronizer.discard_frames()
    assert harness.play(make_events("frame", 2050, 2200)).stamps == [0, 50, 100, 150, 2050, 2100, 2150]


def test_synchronizer_reports_unsynchronized_or_missing_camera():
    frames = make_events("frame", 0, 1000)
    assert (
        SyncHarness("right", use_imu=False)
        .play(frames, make_events("right", 0, 1000, offset_ms=20))
        .find_log_lines("20.0 ms from")
    )
    assert SyncHarness("depth", use_imu=False).play(frames).find_log_lines("no depth images arrive")


def test_synchronizer_drops_oldest_frames_and_no_imu_sample_under_overload():
    harness = SyncHarness(image_buffer_size=5)
    for _, name, stamp_ms in sorted(make_events("imu", 0, 2000) + make_events("frame", 0, 2000)):
        harness.deliver(name, stamp_ms)
    harness.play(make_events("imu", 2000, 2500), make_events("frame", 2000, 2500))
    assert harness.stamps == list(range(1750, 2500, 50))
    assert harness.diagnostics.counts["dropped frames"] == 35
    assert harness.imu == list(range(0, 2500, 5))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_synchronizer_drops_non_finite_imu_sample(value):
    harness = SyncHarness()
    harness.synchronizer.add_imu(MS, (0, value, 0, 0, 0, 9.81))
    assert harness.synchronizer.pop_imu() is None
    assert harness.diagnostics.counts["dropped IMU samples"] == 1


def test_diagnostics_throttles_log_and_expires_fault():
    harness = SyncHarness()
    for harness.now_ms in range(0, 15_000, 100):
        harness.diagnostics.report_fault("name", "text")
    assert harness.log == ["text", "text"]
    assert harness.diagnostics.active_faults == {"name": "text"}
    harness.now_ms += 4000
    assert harness.diagnostics.active_faults == {}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["imu", "frame", "right"]), st.integers(-30, 200), st.integers(1, 60))))
def test_synchronizer_keeps_stamps_monotonic_between_jumps_and_counts_all_frames(events):
    harness, last_ms = SyncHarness("right"), -math.inf
    for name, stamp, scale in [*events, (None, 0, 1000)]:
        harness.now_ms += scale
        jumps, frames = len(harness.jumps), len(harness.frames)
        harness.deliver(name, stamp * scale)
        harness.pop_outputs()
        last_ms = -math.inf if len(harness.jumps) > jumps else last_ms
        for stamp_ms, *_ in harness.frames[frames:]:
            assert stamp_ms > last_ms
            last_ms = stamp_ms
    counts = harness.diagnostics.counts
    assert 0 <= counts["frames"] - counts["dropped frames"] - len(harness.frames) <= 2  # the frames with pending stamps


@pytest.mark.parametrize(("offset_ms", "nearest_offset_ms"), [(-20, 13), (-12, -12), (15, 15), (20, -13)])
def test_synchronizer_pairs_depth_by_nearest_stamp(offset_ms, nearest_offset_ms):
    frames = [(ms, "frame", ms) for ms in range(0, 990, 33)]
    depths = [(ms + offset_ms + 4, "depth", ms + offset_ms) for ms in range(-66, 1056, 33)]
    harness = SyncHarness("depth", use_imu=False).play(frames, depths)
    assert harness.secondaries == [ms + nearest_offset_ms for ms in harness.stamps]
    assert (len(harness.stamps), harness.log) == (30, [])
