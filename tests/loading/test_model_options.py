import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cloneward.errors import InputError
from cloneward.options.model import ModelOptions


@pytest.mark.parametrize(
    ("name", "given_as", "value"),
    [
        ("mean", "0.485, 0.456,0.406", (0.485, 0.456, 0.406)),
        ("mean", 0.5, (0.5,)),
        ("std", np.full((3, 1, 1), 0.5), (0.5, 0.5, 0.5)),
        ("pixel_range", "-1 1", (-1, 1)),
        ("pixel_range", "-1..1", (-1, 1)),
        ("input_shape", "3X32x48", (3, 32, 48)),
        ("input_shape", [28, 28], (1, 28, 28)),
        ("expect_accuracy", "91.5", 0.915),
        ("expect_accuracy", "1%", 0.01),
        ("expect_accuracy", 1, 1),
        ("class_order", 'dog, "cat, black",猫', ("dog", "cat, black", "猫")),
        ("class_order", "none,0..2", ("none", "0", "1", "2")),
        ("class_order", [2, 1], ("2", "1")),
    ],
)
def test_spellings(name, given_as, value):
    assert getattr(ModelOptions.parse({name: given_as}), name) == value


@pytest.mark.parametrize(
    "values",
    [
        {"std": "0"},
        {"mean": "1,2"},
        {"mean": "nan"},
        {"pixel_range": (1, 1)},
        {"input_shape": "32x32x3"},
        {"expect_accuracy": 101},
        {"expect_accuracy": "high"},
        {"class_order": "a,b,a"},
        {"crop": 256, "resize": 224},
    ],
)
def test_bad_values_name_their_flag(values):
    with pytest.raises(InputError, match="--" + next(iter(values)).replace("_", "-")):
        ModelOptions.parse(values)


@given(st.sampled_from(list(ModelOptions.model_fields)), st.text('0123456789.,x%-e "\r\0a', max_size=12))
def test_any_text_is_read_or_refused(name, text):
    try:
        options = ModelOptions.parse({name: text})
    except InputError as error:
        assert name.replace("_", "-") in str(error)
    else:
        assert ModelOptions.parse(options.model_dump()) == options
