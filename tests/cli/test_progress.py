from txnflow.cli.progress import Display
from txnflow.store.job import LiveStatus
from txnflow.store.runs import StageRecord


def show_a_stage(to_its_end):
    with Display() as display:
        for step in range(250, 1000):
            live = LiveStatus(done=step, total=1000, doing="[b]x", events_per_second=12345.6, eta_seconds=75)
            display.update("pretrain", live.model_copy(update={"warnings": ["Mind the gap."]}))
        display.warn("Mind the gap.")
        if to_its_end:
            display.ended("pretrain", StageRecord(status="computed", seconds=3700))


def test_a_log_file_gets_few_plain_lines_and_each_warning_once(capfd):
    show_a_stage(to_its_end=True)
    assert capfd.readouterr() == (
        "",
        "warning: Mind the gap.\npretrain   25%  ETA 1m 15s  12,346 events/s  [b]x\npretrain  computed in 1h 01m\n",
    )


def test_a_terminal_gets_a_bar(capfd, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    show_a_stage(to_its_end=False)
    text = capfd.readouterr().err
    assert "━" in text and "99%  ETA 1m 15s  12,346 events/s  [b]x" in text
