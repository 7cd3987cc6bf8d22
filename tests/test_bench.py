"""`seetell bench` chooses, runs and records its jobs. No test here depends on a time."""

import os
from pathlib import Path

import nbformat
import pytest
import torch
from test_slow_widgets import Counter

from helpers.cli import bench, main
from helpers.cli.bench import jobs, processes, sizes, timing, widgets
from helpers.cli.bench.training import multiplied
from helpers.core.device import has_bfloat16
from helpers.core.paths import lesson_paths
from helpers.core.records import load_record
from helpers.datasets.bundled import bundled_photos
from helpers.datasets.contents import originals

needs_avx2 = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="no AVX2")


@pytest.fixture
def ran(monkeypatch):
    """ran(words) is the exit code and the record. Jobs do nothing, and `search` fails."""

    def solo(work, job):
        if job == "search":
            raise FileNotFoundError(f"{Path.cwd()} is missing")
        return {"row": {"bfloat16": has_bfloat16(torch.device("cpu"))}}

    monkeypatch.setattr(bench, "_alone", solo)
    monkeypatch.setattr(bench, "_peaks", lambda _: {})
    monkeypatch.setattr(bench, "_compare", lambda *_: {})
    return lambda words: (main(["bench", *words.split(), "--out", "b.json"]), load_record("b.json"))


def test_names_groups_and_the_older_option_add_up(ran, capsys):
    code, record = ran("widgets occlusion-vgg16 --jobs widgets-fcln top")
    assert not code and [*record.results] == [*jobs.WIDGETS, "occlusion-vgg", "top"]
    assert len(ran("lessons")[1].results) == len(lesson_paths())
    assert [*ran("")[1].results] == jobs.GROUPS["quick"]
    assert set(jobs.GROUPS["quick"]) < set(jobs.GROUPS["all"]) - set(jobs.LESSONS)
    with pytest.raises(SystemExit):
        ran("widget")
    assert "no job or group 'widget'" in capsys.readouterr().err


def test_a_job_that_fails_is_named_and_the_rest_go_on(ran, capsys):
    code, record = ran("search exports")
    assert code == 1 and "FAILED" in capsys.readouterr().out and "row" in record.results["exports"]
    assert record.results["search"] == {"failed": "FileNotFoundError"}


@needs_avx2
def test_the_cap_is_recorded_and_then_lifted(ran, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL")
    before = dict(os.environ)
    record = ran("exports --avx2")[1]
    assert record.settings["caps"] == bench.AVX2 and "--avx2" in record.command
    assert not record.results["exports"]["row"]["bfloat16"] and dict(os.environ) == before


@needs_avx2
def test_the_cap_binds_in_a_jobs_process():
    with bench._environment(bench.AVX2):
        assert bench._alone(torch.backends.cpu.get_cpu_capability) == "AVX2"


def test_the_peak_is_that_of_the_fastest_kernel(monkeypatch):
    for fastest in range(3):
        seconds = iter([1e-3 if n == fastest else 1e3 for n in range(3)])
        monkeypatch.setattr(timing, "timed", lambda *_, seconds=seconds: (next(seconds), None))
        assert timing.peak_flops("float32") > 1e12


def test_a_widgets_first_picture_is_timed_apart_from_its_last(monkeypatch):
    panel = Counter()
    clock = type("Clock", (), {"perf_counter": lambda: len(panel.done)})  # a second a step
    monkeypatch.setattr(widgets, "time", clock)
    row = widgets.moves(panel, panel.number, "value", (1, 2))
    assert row == {"first_ms": 1000, "finished_ms": 3000, "longest_step_ms": 1000}
    with pytest.raises(ValueError, match="Not nine"):
        widgets.moves(panel, panel.number, "value", [9])


def test_every_export_is_read_whole():
    assert [what.split(",")[0] for what, _ in sizes.exports(3)] == "COCO VOC YOLO LabelMe".split()


def test_a_lesson_has_an_empty_cache_and_its_kernels_memory_counts(monkeypatch, tmp_path):
    def lesson(code):
        cells = [nbformat.v4.new_code_cell(code)]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "a.ipynb")
        return jobs.run_solo("imports")["a"]

    monkeypatch.setenv("SEETELL_SCALE", "paper")
    monkeypatch.setitem(jobs.SOLO, "imports", lambda: processes.lesson(tmp_path / "a.ipynb"))
    Path("cache").mkdir()
    code = "import os; assert not os.path.exists(os.environ['SEETELL_CACHE']); open('left', 'w')\n"
    code += "assert os.environ['SEETELL_SCALE'] == 'bundled'\n"
    row = lesson(code + "kept = b'x' * 10**9")
    assert (row["megabytes"] >= 1000 or os.name == "nt") and not Path("left").exists()
    with pytest.raises(ChildProcessError, match="ZeroDivisionError"):
        lesson("1 / 0")


def test_a_larger_epoch_has_no_copies_for_the_trainer_to_leave_out(tmp_path):
    few = bundled_photos().sample(12)
    many = multiplied(few, 3, tmp_path / "photos")
    assert len(set(originals(many.paths))) == 36
    assert set(many.class_names) == {path.parent.name for path in few.paths}
