import re
import subprocess
import sys
from pathlib import Path

import pytest
from reading import Page
from results import full_result, head_run, made_up_result, made_up_run, photo_result

from cloneward.evaluation.findings import findings
from cloneward.evaluation.result import Check, Result, TargetResult
from cloneward.reporting.page import render_report
from cloneward.reporting.summary import summary

DECOY = TargetResult(defense="decoy", accuracy=0.898)
RESULTS = {
    "one run": made_up_result([made_up_run()]),
    "no runs": made_up_result([]),
    "all failed": made_up_result([made_up_run(score=None)]),
    "collapsed": made_up_result([made_up_run(score=0.1, status="inconclusive", reason="it diverged")]),
    "always wrong": made_up_result([made_up_run(), made_up_run(defense="decoy")], DECOY, accuracy=0.0),
    "unlabelled": made_up_result(
        [made_up_run(labelled=False), made_up_run(score=0.2, labelled=False, defense="decoy")],
        TargetResult(defense="decoy", accuracy=None, fidelity=0.998),
        accuracy=None,
    ),
    "hardened": made_up_result([made_up_run(score=0.1, defense="decoy", rejected_queries=9900)], DECOY),
    "nothing helps": made_up_result([made_up_run(), made_up_run(defense="decoy")], DECOY),
    "photos": photo_result(
        [
            head_run(),
            made_up_run("textures", 0.3),
            head_run("collage", 0.83),
            head_run("remix", 0.88, no_query_accuracy=0.87),
        ],
        price=1.5,
        currency="<b>",
    ),
    "audit": full_result(),
    "comparison": full_result(["decoy", "meco"]),
}


@pytest.fixture(scope="module")
def pages():
    return {name: render_report(result) for name, result in RESULTS.items()}


@pytest.mark.parametrize("name", RESULTS)
def test_every_finding_is_stated_and_none_promises_anything(pages, name):
    text = Page(pages[name]).text
    assert all(finding.sentence in text for finding in findings(RESULTS[name]))
    assert "lower bound" in text
    assert not re.search(r"\b(safe|safer|safely|None|nan)\b", " ".join([text, *summary(RESULTS[name])]))


@pytest.mark.parametrize("name", RESULTS)
def test_every_verdict_has_three_sentences(name):
    verdict = RESULTS[name].verdict
    assert [len(re.findall(r"\.( |$)", part)) for part in (verdict.headline, *verdict.paragraphs)] == [
        1,
        1,
        1,
    ]


@pytest.mark.parametrize("name", RESULTS)
def test_the_page_needs_nothing_outside_itself(pages, name):
    page = Page(pages[name])
    assert not {"script", "link", "iframe", "object"} & {tag for tag, _ in page.elements}
    assert not re.search(r"://|@import|url\((?!#)", pages[name])
    assert all(source.startswith("data:image/png;base64,") for source in page.attribute("src"))
    assert set(page.attribute("href") + page.attribute("xlink:href")) <= {
        f"#{name}" for name in page.attribute("id")
    }


def test_a_stored_result_gives_the_same_page(pages):
    stored = RESULTS["comparison"].model_dump_json()
    assert render_report(Result.model_validate_json(stored)) == pages["comparison"]


def test_an_audit_shows_its_evidence(pages):
    page = Page(pages["audit"])
    sections = ["findings", "checks", "next", "curves", "runs", "classes", "transfer"]
    sections += ["pictures", "traces", "settings"]
    assert [attributes["id"] for tag, attributes in page.elements if tag == "section"] == sections
    assert ["procedural", "probabilities", "2,500", "10,000", "–", "no data"] in Page(pages["one run"]).rows
    assert len(page.attribute("src")) == 3
    for expected in ("--show-images", "mega: noise set loss", "PGD, untargeted", "ab" * 32, "split 80 to 20"):
        assert expected in page.text


def test_a_comparison_shows_gains_costs_and_what_got_through(pages):
    page = Page(pages["comparison"])
    assert "Use decoy" in page.text and "No defense here stopped the thief with real images" in page.text
    assert "Clone accuracy against honest accuracy" in page.text
    for cost in (
        ["Strength", "–", "0.25", "0.25"],
        ["Accuracy", "90.00%", "89.89%", "89.78%"],
        ["l1", "0.000", "0.020", "0.040"],
        ["Rejected", "–", "0.30%", "–"],
        ["Slowdown", "1.00x", "1.15x", "1.30x"],
    ):
        assert cost in page.rows
    assert ["all", "2,000", "0.30%", "0.14 to 0.65%"] in page.rows
    assert ["blur", "90.0%", "89.9%", "89.8%"] in page.rows
    assert ["pixelation†", "83.0%", "75.9%", "82.8%"] in page.rows
    assert ["fox", "200", "1.00%", "0.30 to 3.60%"] in page.rows


def test_a_thief_that_was_not_run_is_not_passed_over(pages):
    missing = "leaves out the thief with a few real images"
    assert missing in Page(pages["hardened"]).text
    assert any(missing in line for line in summary(RESULTS["hardened"]))


def test_a_failed_run_shows_its_reason_and_lowers_no_score():
    runs = [made_up_run(score=0.8), made_up_run(score=0.6, seed=1), made_up_run(score=None, seed=2)]
    rows = Page(render_report(made_up_result(runs))).rows
    assert ["78%", "70.0% ± 14.1", "70.0% ± 14.1", "no data", "2 of 3"] in [row[2:7] for row in rows]
    assert ["procedural, probabilities", "failed", "seed 2", "Out of memory."] in rows


def test_a_thousand_classes_and_hundreds_of_runs_stay_short():
    names = [f"class {number}" for number in range(1000)]
    html = render_report(full_result([f"defense-{number}" for number in range(11)], names, seeds=3))
    unfolded = Page(re.sub(r"(?s)<details>.*?</details>", "", html))
    assert len(unfolded.rows) < 200 and len(html) < 500_000
    assert "Of 1,000 classes" in unfolded.text


def named_throughout(name):
    result = full_result([name], [name, "b"], seeds=1, attacks={name: 0.8}, name=name, notes=[name])
    result.runs.append(made_up_run("noise", None, reason=name))
    result.checks.append(Check(id=name, message=name))
    result.settings[name] = name
    return result


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ['"><script>x()', "</svg>{{ 7*7 }}", r"$\frac$ 猫 قطة", "&lt;b&gt;"])
def test_names_stay_text(name):
    html = render_report(named_throughout(name))
    page, innocent = Page(html), Page(render_report(named_throughout("cat")))
    assert [tag for tag, _ in page.elements] == [tag for tag, _ in innocent.elements]
    assert name in [row[0] for row in page.rows]
    assert any(name in Page(legend).text for legend in re.findall(r'(?s)<ul class="legend">.*?</ul>', html))


def test_control_characters_and_undecodable_file_names_are_spelled_out():
    result = named_throughout("a\x1b[2J\u202e\udcff\nb")
    for output in (render_report(result), " ".join(summary(result))):
        assert r"a\x1b[2J\u202e\udcff b" in output
        assert not re.search("[\x1b\u202e\udcff]", output)
    assert not any("\n" in line for line in summary(result))


def test_each_thief_has_its_start_its_gain_and_its_cost(pages):
    page, terminal = Page(pages["photos"]), " ".join(summary(RESULTS["photos"]))
    assert "With no query 87.0% The API adds 1.0 points (within error)" in page.text
    assert "With no query 20.0%, guessing The API adds 63.0 points" in page.text
    assert "With unrelated photos and 10,000 queries (<b>15.00)" in page.text
    assert "unrelated photos 92% 83.0% 20.0% 63.0 5,000 <b>7.50" in " ".join(terminal.split())
    for output in (page.text, terminal):
        assert "head on the public backbones hf:facebook/dinov2-small and timm:resnet18" in output
        assert "unrelated photos" in output and "similar data" not in output
    assert "textures, compact from scratch" in [row[0] for row in page.rows]
    assert "unrelated images" in Page(pages["audit"]).text


def test_a_result_of_the_first_release_renders_without_guessing_at_paths():
    page = Page(render_report(Result.read(Path(__file__).parents[1] / "fixtures/result-1.json")))
    assert "Verdict" in page.text and "pre" not in [tag for tag, _ in page.elements]


def test_the_summary_of_a_comparison_is_short():
    lines = summary(full_result([f"defense-{number}" for number in range(11)]))
    assert lines[0].startswith("Verdict: ")
    assert "model.onnx: Accuracy 90.00% on 2,000 images of pets." in lines
    table = [line for line in lines if line.startswith(("Defense", "undefended", "defense-"))]
    assert len(table) == 13 and max(map(len, table)) <= 80 and len(lines) < 60
    assert any(line.startswith("Use defense-0") for line in lines)
    assert lines[-1].startswith("Check (curve-still-rising)")


def test_the_summary_states_detected_preprocessing_once():
    note = "The model takes pixels in 0..1. Flags override this."
    lines = summary(made_up_result([made_up_run()], notes=[note]))
    assert [line for line in lines if "0..1" in line] == [f"Preprocessing: {note}"]


def test_reporting_needs_no_torch():
    code = "import sys, cloneward.reporting.page; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
