from capcritic.common import console


def test_the_first_progress_line_has_an_estimate(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: now[0])
    with console.progress("RL", total=110, done=10) as advance:
        now[0] = 36
        advance(1, "")
    assert "RL 11/110, 0:59:24 left" in capsys.readouterr().err
