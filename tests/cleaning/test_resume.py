import pytest

from holo.cleaning.model_format import CLEANER_FORMAT
from holo.cleaning.options import CleaningOptions
from holo.cleaning.pipeline import clean_table
from holo.datasets.generators import make_orders
from holo.inference import em
from holo.io.dataframes import read_frame
from holo.progress import StageTracker

ORDERS = make_orders(300, 1).dirty


def fit_orders(resume_directory, frame=ORDERS):
    settings = {"trainer.steps": 5, "detection.steps": 5}
    options = CleaningOptions(
        "zip -> city", key="order_id", settings=settings, resume_directory=resume_directory
    )
    return clean_table(read_frame(frame), options, StageTracker())


def interrupt_fit(resume_directory, monkeypatch, iteration_count):
    train, calls = em.train_intension, iter(range(iteration_count))

    def train_or_interrupt(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return train(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(em, "train_intension", train_or_interrupt)
        fit_orders(resume_directory)


@pytest.fixture(scope="module")
def uninterrupted():
    return fit_orders(None)


@pytest.mark.parametrize("iteration_count", [1, 2])
def test_resumed_fit_equals_uninterrupted_fit(tmp_path, monkeypatch, uninterrupted, iteration_count):
    interrupt_fit(tmp_path, monkeypatch, iteration_count)
    resumed = fit_orders(tmp_path)
    assert resumed.notes == [f"Resumed an interrupted fit after round {iteration_count}"]
    assert CLEANER_FORMAT.to_bytes(resumed.checkpoint) == CLEANER_FORMAT.to_bytes(uninterrupted.checkpoint)
    assert resumed.losses == uninterrupted.losses and resumed.cells.equals(uninterrupted.cells)
    assert not list(tmp_path.iterdir())


def test_fit_restarts_for_other_table_or_corrupt_checkpoint(tmp_path, monkeypatch, uninterrupted):
    interrupt_fit(tmp_path, monkeypatch, 1)
    (checkpoint_path,) = tmp_path.iterdir()
    assert not fit_orders(tmp_path, ORDERS[::-1]).notes and checkpoint_path.exists()
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-9])
    restarted = fit_orders(tmp_path)
    assert not restarted.notes and restarted.cells.equals(uninterrupted.cells)
