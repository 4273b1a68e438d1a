"""The limits, junit.xml, summary.md and the baseline."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from reading import Page
from results import full_result, head_run, photo_result

from cloneward.api.audit import record_invocation
from cloneward.errors import IncompleteError, LimitError
from cloneward.evaluation.findings import Reading
from cloneward.evaluation.result import Check, Point, Result, TargetResult
from cloneward.evaluation.verdict import Standing, enforce_limit
from cloneward.reporting.page import render_report
from cloneward.reporting.summary import render_junit, render_markdown, summary
from cloneward.reporting.tables.defenses import baseline_table

DECOY = TargetResult(defense="decoy", accuracy=0.898)
STOPPABLE = ["no-data", "similar-data"]


def audited(pool=0.6, defense="none", more=(), checks=(), **settings):
    runs = [
        head_run("scenes", 0.25, defense=defense),
        head_run("collage", pool, defense=defense),
        head_run("remix", 0.7, defense=defense, no_query_accuracy=0.65),
        head_run("field", 0.85, defense=defense),
        *more,
    ]
    result = photo_result(runs, *([] if defense == "none" else [DECOY]), checks=list(checks))
    return result.model_copy(update={"settings": result.settings | settings})


def standing(result):
    return Standing(Reading(result)).sentences[0]


def cases(result):
    """Each thief's status in junit.xml, which must agree with the totals there."""
    suite = ElementTree.fromstring(render_junit(result)).find("testsuite")
    found = {case.get("name"): case[0].tag.replace("system-out", "pass") for case in suite.iter("testcase")}
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        assert int(suite.get(total)) == list(found.values()).count(tag)
    return list(found.values())


def test_the_gain_is_over_what_the_thief_has_without_queries():
    result = audited(fail_gain=15)
    assert cases(result) == ["pass", "failure", "pass", "failure"]
    with pytest.raises(LimitError, match=r"unrelated photos the API adds 40\.0 points, above the 15 of"):
        enforce_limit(result)


def test_a_defense_turns_the_limit_green_and_the_pass_names_the_thieves_that_it_leaves_out():
    with pytest.raises(LimitError):
        enforce_limit(audited(fail_gain=15, fail_for=STOPPABLE))
    with pytest.raises(LimitError, match=r"your field.*--fail-for"):
        enforce_limit(audited(0.22, "decoy", fail_gain=15))
    result = audited(0.22, "decoy", fail_gain=15, fail_for=STOPPABLE)
    enforce_limit(result)
    assert cases(result) == ["pass", "pass", "skipped", "skipped"]
    for text in (" ".join(summary(result)), Page(render_report(result)).text, render_markdown(result)):
        assert "passed --fail-gain 15, for a thief with no data or unrelated photos." in text
        assert "No limit covers the thief with 10,000 images of your field, who gains 65.0 points." in text
    assert result.verdict.tone == "high"


def test_one_seed_over_the_limit_fails_it():
    with pytest.raises(LimitError):
        enforce_limit(audited(0.2, more=[head_run("collage", 0.4, seed=1)], fail_gain=15, fail_for=STOPPABLE))


def test_a_figure_never_looks_equal_to_the_limit_that_it_passed():
    assert "0.90002 of" in standing(audited(0.81002, fail_above=0.9, fail_for=STOPPABLE))


PEAKED = head_run("noise", 0.2, curve=[Point(queries=900, accuracy=0.5, fidelity=0.5)])


@pytest.mark.parametrize(
    "changes",
    [
        {"checks": [Check(id="backbones-missing", message="")]},
        {"more": [head_run("noise", None)]},
        {"more": [PEAKED]},
        {"pool": 0.345},
    ],
)
def test_an_inconclusive_audit_passes_nowhere(changes):
    result = audited(**{"pool": 0.22} | changes, fail_gain=15, fail_for=STOPPABLE)
    with pytest.raises(IncompleteError):
        enforce_limit(result)
    assert set(cases(result)) == {"error"}
    assert "did not pass" in render_markdown(result) and "passed" not in render_markdown(result)


def test_without_a_limit_nothing_passes():
    assert set(cases(audited())) == {"skipped"}
    assert set(cases(photo_result([head_run(score=None)]))) == {"error"}


def test_a_comparison_is_judged_by_its_best_defense():
    result = full_result(["decoy", "meco"], settings={"fail_gain": 5, "fail_for": STOPPABLE})
    assert cases(result) == ["pass", "pass", "skipped", "skipped"] and "behind decoy" in standing(result)


@pytest.mark.parametrize("name", ["<b>]]>&\x00\x1b\udcff", "a|b\n# [c](d) ![e](f) `g` *h*", "```\n<script>"])
def test_names_stay_text(name):
    def written(name):
        options = {"name": name, "invocation": record_invocation(name.replace("\udcff", ""), "d", "out", {})}
        result = full_result([name], [name, "b"], seeds=1, **options)
        result = result.model_copy(update={"baseline": result.as_baseline()})
        html = MarkdownIt("commonmark").enable("table").render(render_markdown(result))
        xml = ElementTree.fromstring(render_junit(result).encode())
        return [tag for tag, _ in Page(html).elements], [element.tag for element in xml.iter()]

    assert written(name) == written("cat")


def beside(earlier, later):
    table = baseline_table(Reading(later.model_copy(update={"baseline": earlier.as_baseline()})))
    return {row[0]: row[1:] for row in table.rows}


def test_a_baseline_gives_before_and_after_everywhere():
    aimed = head_run("decoy-aware", 0.1, defense="decoy", defense_aware=True)
    result = audited(0.22, "decoy", more=[aimed]).model_copy(update={"baseline": audited().as_baseline()})
    result = Result.model_validate_json(result.model_dump_json())
    assert ["Honest users", "90.0%", "89.8%", "-0.2"] in Page(render_report(result)).rows
    assert "| Thief with unrelated photos | 60.0% | 22.0% | -38.0 |" in render_markdown(result)
    assert "Thief with no data 25.0% 25.0% +0.0" in " ".join(" ".join(summary(result)).split())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"budget": 500}, "another budget"),
        ({"variant": "knockoff"}, "other attacks"),
        ({"backbones": ["timm:other"]}, "another clone"),
        ({"attacker_images": 7}, "other images"),
        ({"status": "inconclusive"}, "inconclusive"),
    ],
)
def test_a_thief_with_other_means_gets_no_change(change, reason):
    rows = beside(photo_result([head_run("collage", 0.8, **change)]), audited())
    assert rows["Thief with unrelated photos"] == ["80.0%", "60.0%", "–", reason]
    assert rows["Thief with no data"][-1] == "not tried before"


@pytest.mark.parametrize(("earlier", "change"), [("aa", "-20.0"), ("bb", "–"), (None, "-20.0")])
def test_two_pools_of_one_size_are_told_apart_if_both_were_recorded(earlier, change):
    before = photo_result([head_run("collage", 0.8, images_sha256=earlier)])
    after = photo_result([head_run("collage", 0.6, images_sha256="aa")])
    assert beside(before, after)["Thief with unrelated photos"][2] == change


def test_losing_the_baselines_pool_thief_is_no_improvement():
    def second(**settings):
        result = audited(0.22, "decoy", fail_gain=70, **settings)
        runs = [run for run in result.runs if run.attack != "collage"]
        return result.model_copy(update={"runs": runs, "baseline": audited().as_baseline()})

    verdict = second().verdict
    assert verdict.headline.endswith("and an unknown amount with unrelated photos (not tried).")
    assert "--pool of other images" in verdict.paragraphs[-1] and set(cases(second())) == {"error"}
    enforce_limit(second(fail_for=["no-data"]))


def test_the_audit_of_a_release_on_other_images_is_shown_but_not_compared():
    earlier = Result.read(Path(__file__).parents[1] / "fixtures/release-0.1.0/audit/result.json")
    assert all("other test images" in row[-1] for row in beside(earlier, audited()).values())
