"""An example feature. With this directory on PYTHONPATH, set intension.custom=same_initial:SameInitial."""

from holo.intension.candidate_features import CandidateFeature


class SameInitial(CandidateFeature):
    """The candidate starts with the same character as the row's `login`."""

    name = "same_initial"
    initial_weight = 1.0

    def compute_values(self, inputs):
        values, logins = inputs.candidates.get_values(), inputs.candidates.get_context_values("login")
        return (values.str[:1].str.lower() == logins.str[:1]).to_numpy(bool, na_value=False)
