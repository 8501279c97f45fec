import sys
import types

from grpo_jax.reporting import progress


def test_a_log_gets_occasional_lines(capsys, monkeypatch):
    clock = types.SimpleNamespace(monotonic=iter(range(0, 100, 10)).__next__)
    monkeypatch.setattr(progress, "time", clock)
    with progress.progress("Training", 10, completed=5) as advance:
        for _ in range(5):
            advance(note="ok\x1b")
    assert capsys.readouterr().err.splitlines() == [
        "Training: 5/10",
        "Training: 7/10, 0:00:30 left, ok\\x1b",
        "Training: 9/10, 0:00:10 left, ok\\x1b",
        "Training: 10/10, took 0:00:50, ok\\x1b",
    ]


def test_a_terminal_gets_a_bar_and_markup_stays_text(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.progress("[/red]", 3) as advance:
        advance(3, note="[/bold]")
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("[/red]", "━", "3/3", "[/bold]"))
