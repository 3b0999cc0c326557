"""An example error type. With this directory on PYTHONPATH, set realizer.custom=word_order:WordOrder."""

from holo.realizer.error_types import StringErrorType


def reverse_words(values):
    return values.str.split(" ").str[::-1].str.join(" ")


class WordOrder(StringErrorType):
    name = "word_order"

    def restore_strings(self, observed_values):
        return reverse_words(observed_values)

    def compute_string_likelihood(self, true_values, observed_values):
        return reverse_words(true_values) == observed_values

    def corrupt_strings(self, true_values, rng):
        return reverse_words(true_values)

    def explain_error(self, errors):
        return "its words are in reverse order"
