import pytest

from support.reading import write
from support.stages import run_here
from support.tables import small_config
from txnflow.config.loading import parse_config
from txnflow.errors import DataError
from txnflow.features.prepared import SUMMARY, PreparedSummary
from txnflow.onboarding.check import check_data
from txnflow.store.home import Home


def config_for(tmp_path, lines, split=None, **data):
    path = write(tmp_path / "t.csv", "card,day,amount,kind,fraud", *lines)
    roles = {"entity": "card", "time": "day", "time_format": "day", "amount": "amount", "label": "fraud"}
    settings = {"path": str(path), "categorical": "kind", "label_delay": "1d"} | roles | data
    return parse_config({"data": settings, "split": split, "runtime": {"threads": 1}})


def test_check_counts_what_the_table_holds(tmp_path):
    lines = ["a,1,0.1,x,1", "a,1,0.2,x,0", "b,2,,,", "a,5,1,x,1", "b,5,2,y,0", "b,8,3,z,0", "b,20,4,z,1"]
    result = check_data(config_for(tmp_path, lines, {"validation_start": 4, "test_start": 7, "test_end": 9}))
    assert (result.rows, result.entities, result.positives, result.unlabelled) == (7, 2, 3, 1)
    assert (result.first_time, result.last_time, result.amount_sum, result.tied_share) == (1, 20, 10.3, 2 / 7)
    amount, kind = result.columns
    assert (amount.missing, amount.min, amount.max) == (1, 0.1, 4)
    assert (kind.common, kind.unseen_share) == ({"x": 3, "z": 2, "y": 1}, 2 / 3)
    periods = [(p.start, p.end, p.events, p.positives) for p in result.periods.values()]
    assert periods == [(1, 4, 3, 1), (4, 6, 2, 1), (7, 9, 1, 0)]
    assert "test period has no positives" in result.warnings[0]


def test_check_and_prepare_agree(tmp_path):
    config = small_config(tmp_path)
    prepared = run_here(Home(tmp_path / "home"), config, until="prepare")["prepare"].path
    summary, result = PreparedSummary.read(prepared / SUMMARY), check_data(config)
    assert (result.rows, result.entities) == (summary.rows, summary.entities)
    for name, counts in summary.periods.items():
        assert counts.model_dump().items() <= result.periods[name].model_dump().items()


def test_what_stops_a_run_for_want_of_data_is_a_warning(tmp_path):
    result = check_data(config_for(tmp_path, ["a,1,1,x,0"]))
    assert (result.rows, result.periods) == (1, {})
    assert "leaves no training period" in result.warnings[0]

    config = config_for(tmp_path, [f"a,{day},1,x,0" for day in range(50)])
    assert "training period has no positives" in check_data(config).warnings[0]
    with pytest.raises(DataError, match="training period has no positives"):
        run_here(Home(tmp_path / "home"), config, until="prepare")


def test_a_field_that_gives_the_label_away_is_pointed_out(tmp_path):
    lines = [f"a,{day},{day % 7},{'stolen,1' if day % 5 == 0 else ',0'}" for day in range(100)]
    suspects = [warning for warning in check_data(config_for(tmp_path, lines)).warnings if "alone" in warning]
    assert len(suspects) == 1
    assert 'Column "kind" alone finds 100% of the frauds' in suspects[0]


@pytest.mark.parametrize("reason", ["stolen", "case {day}"])
def test_a_field_that_gives_the_label_away_for_many_cards_stops_check_and_run_unless_it_is_trusted(tmp_path, reason):
    kinds = [f"{reason.format(day=day)},1" if day % 5 == 0 else ",0" for day in range(200)]
    lines = [f"{day % 23},{day},{day % 7},{kind}" for day, kind in enumerate(kinds)]
    config = config_for(tmp_path, lines)
    with pytest.raises(DataError, match=r'"kind" alone gives the fraud label away.*data.categorical'):
        check_data(config)
    with pytest.raises(DataError, match="gives the fraud label away"):
        run_here(Home(tmp_path / "home"), config, until="prepare")
    assert check_data(config_for(tmp_path, lines, trusted_inputs="Kind")).positives == 40


def test_a_filter_that_takes_far_more_than_its_share_of_the_frauds_is_pointed_out(tmp_path):
    lines = [f"a,{day},{day % 7},{'x' if day % 10 else 'void'},{int(day % 5 == 0)}" for day in range(100)]
    warnings = check_data(config_for(tmp_path, lines, where={"kind": "x"})).warnings
    assert warnings[0].startswith("data.where leaves out 10% of the rows, but 50% of the frauds.")
