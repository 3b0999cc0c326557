"""The public signatures and `CleaningOptions` declare the same options."""

import inspect

import pytest

import holo
from holo.cleaning.options import CleaningOptions


def get_defaults(function):
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


@pytest.mark.parametrize("function", [holo.clean, holo.Cleaner])
def test_every_public_parameter_is_an_option_with_the_same_default(function):
    defaults = get_defaults(function)
    options = {
        name: default for name, default in defaults.items() if name not in ("frame", "progress", "encoding")
    }
    assert options.items() <= get_defaults(CleaningOptions).items()


def test_named_argument_overrides_settings_unless_it_is_none():
    settings = {"seed": 1, "decision.min_confidence": 0.6}
    options = CleaningOptions.from_arguments({"settings": settings, "seed": 2, "min_confidence": None})
    assert (options.resolved_settings.seed, options.resolved_settings.decision.min_confidence) == (2, 0.6)
