"""Argument validation raises `TypeError` for a wrong type and `ValueError` for a wrong value."""

import re
from functools import partial

import numpy as np
import pytest

import cellsde as cs
from cellsde._checks import (
    create_rng,
    require_choice,
    require_count,
    require_device,
    require_jobs,
    require_number,
    require_positive,
)

#: The parameter name, the validator, valid values, values of a wrong type, and invalid values of the right type.
CASES = [
    ("count", partial(require_count, "count", maximum=9), [1, np.int8(9)], [2.0, "2", True, None], [0, 10]),
    ("number", partial(require_number, "number", minimum=0), [0, np.float32(2)], ["1", True, 1j], [-1, np.nan, np.inf]),
    ("rate", partial(require_positive, "rate", maximum=1), [1e-9, 1], [None, [0.5]], [0, 1.5]),
    ("mode", partial(require_choice, "mode", choices=("a", None)), ["a", np.str_("a"), None], [1, ["a"]], ["b"]),
    ("flag", partial(require_choice, "flag", choices=(False, True)), [True, np.False_], ["yes", None, 2], []),
    ("device", require_device, ["auto", "cuda:1"], [0, None], ["gpu"]),
    ("n_jobs", require_jobs, [None, -1, 2], [1.5, True], [0]),
    ("rng", create_rng, [None, 0, np.random.default_rng(0)], ["0", 0.5], [-1]),
]


@pytest.mark.parametrize(
    ("name", "validate", "valid", "wrong_types", "wrong_values"), CASES, ids=[case[0] for case in CASES]
)
def test_error_class_and_message_identify_the_invalid_argument(name, validate, valid, wrong_types, wrong_values):
    for value in valid:
        validate(value)
    for error_class, values in ((TypeError, wrong_types), (ValueError, wrong_values)):
        for value in values:
            with pytest.raises(error_class, match=f"`{name}` must be .*, not {re.escape(repr(value))}"):
                validate(value)


def test_settings_of_another_model_raise_type_error():
    with pytest.raises(TypeError, match="dict or FBSDESettings, not OUSettings"):
        cs.FBSDESettings.from_argument(cs.OUSettings())
