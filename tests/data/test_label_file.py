import pytest

from support.reading import column, micros, read, write
from txnflow.errors import DataError


def with_labels(tmp_path, *lines, **settings):
    events = write(tmp_path / "t.csv", "id,card,time", *(f"{i},a,13/03/2024 10:00" for i in (1, 2, 3)))
    labels = write(tmp_path / "frauds.csv", *lines)
    return read(events, id="id", label_file={"path": str(labels)}, **settings)


def test_listed_events_are_frauds_from_their_earliest_report(tmp_path):
    lines = "ID;Known At;fraud", "1.0;05/04/2024;1", "1;01/04/2024;1", "3;2024-03-13;1", "99;01/04/2024;1"
    loaded, events = with_labels(tmp_path, *lines)
    assert column(events, "label") == [1, 0, 1]
    # A date on the event's own day counts from the end of that day.
    assert column(events, "known_at") == [micros("2024-04-01"), None, micros("2024-03-14")]
    assert loaded.warnings == [
        '1 of the 3 ids in frauds.csv are not in the data, such as "99".',
        "1 rows of frauds.csv repeat an id. The earliest time counts.",
        'Every row of frauds.csv counts as a fraud: its column "fraud" is not read.',
    ]
    assert len(loaded.checksums["labels"]) == 1


def test_a_report_before_its_event_is_a_bad_row(tmp_path):
    with pytest.raises(DataError, match=r'frauds.csv line 3: .* in column "known_at" is before its event'):
        with_labels(tmp_path, "id,known_at", "1,2024-04-01", "2,2024-03-01")


def test_a_skipped_report_never_turns_a_fraud_into_a_negative(tmp_path):
    lines = "id,known_at", "1,2024-03-01", "2,soon"
    loaded, events = with_labels(tmp_path, *lines, on_bad_rows="skip", rejects=tmp_path / "bad.csv")
    assert column(events, "known_at") == [micros("2024-03-20T10:00")] * 2 + [None]
    assert (loaded.skipped, column(events, "label")) == (0, [1, 1, 0])
    assert (tmp_path / "bad.csv").read_text().count("frauds.csv") == 2


def test_a_list_of_other_ids_is_refused_except_when_scoring(tmp_path):
    with pytest.raises(DataError, match=r'None of the 1 ids .* "T-1", and events have ids such as "1"'):
        with_labels(tmp_path, "id,known_at", "T-1,2024-04-01")
    assert with_labels(tmp_path, "id,known_at", "T-1,2024-04-01", scoring=True)[0].warnings == []


@pytest.mark.parametrize("scoring", [False, True])
def test_a_listed_event_that_is_marked_as_no_fraud_is_refused(tmp_path, scoring):
    with pytest.raises(DataError, match=r'frauds.csv line 3: "No" in column "is_fraud" says .* \(1 in all\)'):
        with_labels(tmp_path, "id,KnownAt,isFraud", "1,2024-04-01,Yes", "2,,No", scoring=scoring)


def test_an_empty_list_is_refused_except_when_scoring(tmp_path):
    with pytest.raises(DataError, match="lists no frauds, so there is nothing to learn from"):
        with_labels(tmp_path, "id,known_at")
    loaded, events = with_labels(tmp_path, "id,known_at", scoring=True)
    assert column(events, "label") == [0, 0, 0]
    assert "lists no frauds" in loaded.warnings[0]
