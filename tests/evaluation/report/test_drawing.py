import pytest

from txnflow.evaluation.report.page import Chart, drawing, logarithmic


@pytest.mark.parametrize("lowest", [0.1, 1e-4, 1e-6])
def test_long_numbers_do_not_push_the_label_out_of_the_picture(lowest):
    with drawing(Chart("Calibration", ""), "Mean score", "Events that are fraud") as axes:
        axes.plot([lowest, 1], [lowest, 1])
        logarithmic(axes, "y", percent=True)
    assert axes.yaxis.label.get_window_extent().x0 >= 0
    assert axes.get_position().x1 == pytest.approx(0.955)
