import pytest
from reading import Page
from results import full_result, head_run, made_up_result, made_up_run, photo_result

from cloneward.evaluation.findings import Reading, findings
from cloneward.evaluation.result import BaseInfo, Check, Detection, MarkFound, TargetResult
from cloneward.reporting.page import render_report
from cloneward.reporting.summary import render_markdown, summary
from cloneward.reporting.verdict import verdict

DECOY = TargetResult(defense="decoy", accuracy=0.898)


def said(result):
    opening = verdict(result)
    return " ".join([opening.headline, *opening.paragraphs, *opening.doubts])


def checks(*ids):
    return [Check(id=name, message="") for name in ids]


def four_thieves(*defended, scores=(0.36, 0.45, 0.7, 0.84), **changes):
    defense = defended[0].defense if defended else "none"
    runs = [
        head_run(attack, score, defense=defense, no_query_accuracy=0.6 if attack == "remix" else None)
        for attack, score in zip(("scenes", "collage", "remix", "field"), scores, strict=True)
    ]
    return photo_result(runs, *defended, **changes)


def test_the_verdict_says_what_the_api_adds_who_matters_and_what_to_do():
    opening = verdict(four_thieves(price=1.5, currency="$"))
    assert opening.headline == (
        "Your model can be cloned: your API adds 16.0 points for a thief with no data, 25.0 points with "
        "unrelated photos, 10.0 points with 100 real images and 64.0 points with 10,000 images of your field."
    )
    thief, step = opening.paragraphs
    assert thief == (
        "The thief with 10,000 images of your field matters most: 10,000 queries ($15.00), in place of "
        "labels for about $400, buy a clone that scores 84.0% against your model's 90.0%, with 1.6 times its "
        "errors, and ten times as many would give about 88% (82 to 96)."
    )
    assert step.startswith("No defense stops a thief with real images") and "--keep-evidence" in step
    assert [command.split()[1] for command in opening.commands] == ["harden", "audit"]


def test_a_defense_changes_the_headline_even_though_the_field_thief_wins():
    headline = verdict(four_thieves(DECOY, scores=(0.15, 0.21, 0.7, 0.84))).headline
    assert "behind decoy, your API adds nothing for a thief with no data, 1.0 points (within" in headline


def test_of_equal_thieves_the_one_who_needs_least_matters_most():
    assert "no data matters most" in said(four_thieves(scores=(0.88, 0.5, 0.7, 0.885)))
    assert "your field matters most" in said(four_thieves(scores=(0.8, 0.5, 0.7, 0.885)))


def test_the_field_thiefs_queries_are_priced_beside_labels_and_its_images_are_owned_up_to():
    usual = four_thieves(price=2, currency="EUR")
    stated = usual.model_copy(update={"settings": usual.settings | {"label_price": "25", "field": True}})
    for show in (lambda result: " ".join(summary(result)), lambda result: Page(render_report(result)).text):
        assert "(20.00 EUR). Having those images labelled would cost $400, at an assumed $40" in show(usual)
        assert "would cost 250 EUR." in show(stated)
        assert "10,000 queries, which --price turns into money." in show(four_thieves())
        assert "your model has seen them" in show(usual) and "has seen them" not in show(stated)


def test_the_monitor_is_credited_only_with_thieves_whom_it_noticed():
    def watched(attack, after):
        seen = Detection(noticed_after=after, evidence=None, accounts=9, prada_after=None, prada_watched=0)
        return head_run(attack, defense="decoy", detection=seen)

    without = " ".join(summary(photo_result([watched("scenes", 20)], DECOY)))
    assert (
        "noticed each attack with no data within 20 " in without and "such a thief is a customer" in without
    )
    both = " ".join(summary(photo_result([watched("scenes", 20), watched("field", None)], DECOY)))
    assert "with no data within 20 " in both and "missed an attack with images of your field" in both


def test_clones_near_guessing_do_not_count_against_the_watermark():
    runs = [
        head_run(name, score, defense="decoy", watermark=MarkFound(p_value=p, p_value_of_labels=1, queries=9))
        for name, score, p in (("scenes", 0.2, 0.5), ("remix", 0.7, 1e-9), ("field", 0.81, 1e-5))
    ]
    text = " ".join(summary(photo_result(runs, DECOY)))
    assert "strong evidence against 1 of 2 clones" in text and "leaves out 1 clone" in text
    assert "no such evidence has 90%" in text


@pytest.mark.parametrize(
    "base", [BaseInfo(), BaseInfo(name="timm:b", source="answers", ranking={"timm:b": 0.4})]
)
def test_every_output_says_what_is_known_of_the_base(base):
    result = four_thieves(base=base)
    for text in (" ".join(summary(result)), Page(render_report(result)).text, render_markdown(result)):
        assert base.sentence in text


def test_an_unknown_base_is_a_doubt_that_blocks_nothing():
    assert "base is unknown" in str(four_thieves(base=BaseInfo(), scores=(0.3, 0.3, 0.3, 0.3)).verdict)
    assert four_thieves(base=BaseInfo(), scores=(0.3, 0.3, 0.3, 0.3)).verdict.tone == "lower"
    assert "unknown" not in str(four_thieves(base=BaseInfo(name="timm:b", source="weights")).verdict)


def test_a_thief_who_needs_no_query_wins_even_if_the_answers_mislead():
    result = photo_result([head_run("remix", 0.3, no_query_accuracy=0.88, defense="decoy")], DECOY)
    assert verdict(result).headline.startswith("A thief's own images give a usable model: behind decoy")
    assert "adds nothing" in said(result) and "scores 88.0%" in said(result)


def test_an_interim_verdict_draws_no_comfort():
    def early(score):
        result = photo_result([head_run(score=score, queries=150)])
        return verdict(result.model_copy(update={"settings": {"interim": True}}))

    assert early(0.3).headline.startswith("It is too early to tell: so far your API adds 10.0 points")
    assert early(0.85).headline.startswith("Your model can be cloned already") and not early(0.85).commands


@pytest.mark.parametrize(
    ("run", "raised", "words"),
    [
        (head_run(score=0.3), ["backbones-missing"], "understates"),
        (head_run(score=0.6), ["no-pretrained-thief"], "understates"),
        (made_up_run(score=0.3), ["no-pretrained-thief"], "understates"),
        (head_run(score=0.85), ["target-near-chance"], "near chance"),
        (head_run(score=0.2, status="inconclusive"), [], "inconclusive"),
        (head_run(score=None), [], "inconclusive"),
        (head_run("collage", 0.25), [], "does not rule out a good one"),
    ],
)
def test_a_low_figure_reassures_nobody(run, raised, words):
    result = photo_result([run], checks=checks(*raised))
    headline = verdict(result).headline
    assert words in headline and summary(result)[0] == f"Verdict: {headline}"
    text = Page(render_report(result)).text
    assert text.index(headline) < text.index("Accuracy 90.00%")


def test_a_good_clone_stands_whatever_else_went_wrong_and_the_doubts_stay():
    result = photo_result([head_run(), head_run("remix", None)], checks=checks("backbones-missing"))
    assert verdict(result).tone == "high"
    for words in ("too low", "1 of 2 runs failed", "leaves out the thief with unrelated photos"):
        assert words in said(result)


def test_where_guessing_scores_high_a_clone_is_judged_by_the_lead_over_it():
    def skewed(score, images):
        return photo_result([head_run("collage", score)], accuracy=0.66, guessing=0.57, test_images=images)

    assert verdict(skewed(0.65, 500)).tone == "high"
    assert "89% of your model's lead over guessing" in " ".join(summary(skewed(0.65, 500)))
    assert "inconclusive" in verdict(skewed(0.58, 500)).headline
    assert "weak clone" in verdict(skewed(0.58, 10_000)).headline


def test_a_clone_within_sampling_error_of_guessing_proves_nothing():
    result = photo_result([head_run("collage", 0.57)], accuracy=0.62, guessing=0.5, test_images=100)
    assert verdict(result).tone == "unknown"


def test_unlabelled_data_is_never_said_to_have_an_accuracy():
    text = said(photo_result([head_run(score=0.9, labelled=False)], accuracy=None))
    assert "agrees with your model on 90.0%" in text and "accuracy" not in text


def test_a_comparison_gives_the_undefended_figures_and_the_defense_to_use():
    compared = verdict(full_result(["decoy", "meco"]))
    assert "undefended, your API adds" in compared.headline and "with decoy" in compared.paragraphs[-1]


@pytest.mark.parametrize(
    ("price", "currency", "cost"),
    [
        (None, None, None),
        (0, "$", "$0.00"),
        (1.5, "EUR", "3.00 EUR"),
        (0.002, "€", "€0.004"),
        (900, None, "1,800"),
    ],
)
def test_money(price, currency, cost):
    assert Reading(photo_result([], price=price, currency=currency)).money(2000) == cost


def test_a_result_gives_its_verdict_and_findings():
    result = full_result(["decoy"])
    assert result.verdict == verdict(result) and result.findings == findings(result)
    assert repr(result.findings[0]) == f"Finding({result.findings[0].sentence!r})"
    assert "verdict" not in result.model_dump()


def test_a_result_shows_itself_briefly_and_its_names_stay_text():
    result = full_result(["decoy", "meco"], name="<script>\x1b$x$\n.onnx")
    assert str(result) == repr(result) and len(repr(result)) < 1800
    assert repr(result).splitlines()[:2] == [
        r"Result for <script>\x1b$x$ .onnx on pets, from 48 runs.",
        f"Verdict: {result.verdict.headline}",
    ]
    shown = Page(result._repr_html_())
    assert {tag for tag, _ in shown.elements} == {"div", "h4", "p", "pre"}
    assert all(line.strip() in shown.text for line in repr(result).splitlines())


def test_a_plan_shows_no_verdict():
    planned = made_up_result([], settings={"planned_runs": 6})
    assert repr(planned) == "Plan for model.onnx on pets: 6 runs."
