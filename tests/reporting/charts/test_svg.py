import math
from xml.etree import ElementTree

import matplotlib
import pytest
from results import full_result

from cloneward.evaluation.findings import Reading
from cloneward.reporting.charts import Series, line_chart, trade_off_chart

pytestmark = pytest.mark.filterwarnings("error")


def texts(chart):
    found = ElementTree.fromstring(chart.svg).iter("{http://www.w3.org/2000/svg}text")
    return {element.text: element for element in found}


def draw(*series, **options):
    return line_chart(series, x_label="Queries", y_label="Accuracy", **options)


def test_names_stay_text_in_a_chart_that_stands_alone():
    name = r"$\frac$ <b>&猫 قطة"
    chart = draw(Series(name, [1, 2], [0, 1]), title="\x1b$x^$", standalone=True)
    assert {name, r"\x1b$x^$"} <= texts(chart).keys()


def test_a_log_axis_reads_as_counts_and_skips_what_it_cannot_place():
    chart = draw(Series("a", [0, 100, 1000, 1e6], [0.1, 0.2, math.nan, 0.9]), log_x=True, shares=True)
    assert {"100", "10k", "1M", "0%", "100%"} <= texts(chart).keys()


@pytest.mark.parametrize("x", [[], [0], [1000]])
def test_a_line_of_one_point_or_none_is_drawn(x):
    assert "Queries" in texts(draw(Series("a", x, [0.5] * len(x)), log_x=True))


def test_a_spread_draws_a_band():
    assert "fill-opacity" in draw(Series("a", [1, 2], [1, 2], [0.1, 0.1])).svg
    assert "fill-opacity" not in draw(Series("a", [1, 2], [1, 2])).svg


def test_the_callers_matplotlib_settings_neither_count_nor_change():
    usual = draw(Series("a", [1, 2], [1, 2])).svg
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        assert draw(Series("a", [1, 2], [1, 2])).svg == usual
        assert matplotlib.rcParams["lines.linewidth"] == 9


def test_each_of_many_defenses_has_a_key_of_its_own():
    names = [f"defense {number}" for number in range(12)]
    legend = trade_off_chart(Reading(full_result(names, seeds=1))).legend
    assert [key.name for key in legend] == ["undefended", *names]
    assert len({(key.colour, key.dashed) for key in legend}) == 13
