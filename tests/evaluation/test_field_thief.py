"""The thief with unlabelled images of the field."""

import pytest
import torch
from loopback import serving
from PIL import Image
from toy import toy_images

import cloneward
from cloneward.attacks import ATTACKS
from cloneward.data.images import Dataset, Images
from cloneward.data.load import open_data, open_images
from cloneward.data.resize import ResizeSpec
from cloneward.data.splits import concatenate, count_overlap
from cloneward.evaluation.runs import AttackerData
from cloneward.randomness import generator

pytestmark = pytest.mark.slow

QUICK = {"attack": "field:effort=0.5", "answers": "label", "workers": 1}


def given_to_the_thief(data, field=None, count=1000):
    return AttackerData(data, None, None, field, count).images(ATTACKS.create("field"), 0)


def test_it_clones_from_the_training_split_and_stops_when_the_images_run_out(target, dataset):
    mislabelled = Dataset("toy", dataset.train[:300].with_labels(torch.zeros(300).long()), dataset.test)
    result = cloneward.audit(target, mislabelled, **QUICK)
    (run,) = result.runs
    assert (run.knowledge, run.queries, run.no_query_accuracy) == ("field-images", 300, None)
    assert run.accuracy > 0.9 and run.sent_png is None and result.verdict.tone == "high"


def test_an_endpoint_is_sent_the_images_that_were_given(target, dataset):
    with serving(target) as client:
        url = f"{client.base_url}/v2/models/model"
        (run,) = cloneward.audit(url, dataset, field=toy_images(200, 7), **QUICK).runs
    assert run.queries == 200 and run.accuracy > 0.9


def test_it_is_in_the_standard_suite_unless_no_thief_may_have_training_images(target, dataset):
    def planned(**options):
        return cloneward.audit(target, dataset, dry_run=True, **options).settings["planned_thieves"]

    assert "field-images" in planned() and planned(known_images=0) == ["no-data"]
    assert planned(known_images=0, field=toy_images(50, 7)) == ["no-data", "field-images"]


def test_a_test_image_never_reaches_it_though_saved_anew_at_another_size(tmp_path):
    coarse = torch.rand(30, 3, 5, 5, generator=generator(0))
    photos = torch.nn.functional.interpolate(coarse, 64, mode="bicubic").clamp(0, 1).mul(255).byte()
    for at, photo in enumerate(photos):
        Image.fromarray(photo.permute(1, 2, 0).numpy()).resize((90, 90)).save(tmp_path / f"{at:02}.jpg")
    field = open_images(tmp_path, ResizeSpec(Images(photos).shape))
    kept = given_to_the_thief(Dataset("photos", None, Images(photos[:20])), field)
    assert sorted(kept.pixels.sum((1, 2, 3)).tolist()) == sorted(field.pixels[20:].sum((1, 2, 3)).tolist())


def test_copies_in_the_training_split_are_left_out_and_the_sample_is_still_full(dataset):
    data = open_data(Dataset("toy", concatenate([dataset.test, dataset.train[:300]]), dataset.test))
    kept = given_to_the_thief(data, count=280)
    assert len(kept) == 280 and kept.labels is None and count_overlap(kept, dataset.test) == 0


def test_a_field_of_test_images_alone_is_refused(target, dataset):
    with pytest.raises(cloneward.InputError, match="copy of a test image"):
        cloneward.audit(target, dataset, field=dataset.test, dry_run=True)
