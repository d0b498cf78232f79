from lesion.report import progress
from lesion.report.progress import Pace, ShownProgress


def test_time_left_is_not_misled_by_stored_answers():
    pace = Pace(total=1000, done=0)
    pace.left_after(800, elapsed=2)
    lefts = [pace.left_after(10, elapsed) for elapsed in range(12, 112, 10)]
    assert [each.total_seconds() for each in lefts] == list(range(190, 90, -10))


def test_time_left_leaves_out_what_was_done_before():
    assert Pace(total=100, done=50).left_after(10, elapsed=5).total_seconds() == 20
    assert Pace(total=100, done=50).left_after(0, elapsed=5) is None


def test_a_log_gets_lines_and_no_bar(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", -1)
    with ShownProgress().stage("Search", 10, done=2) as advance:
        advance(8)
    assert capsys.readouterr().err.splitlines() == ["Search: 20% done before", "Search: 100%, 0:00:00 left"]
