import pandas as pd
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import CSVLogger

import holo
from holo.datasets.generators import make_orders
from holo.intension.hyperparameters import OptimizerHyperparameters
from holo.intension.lightning_driver import LightningDriver
from holo.intension.model import TrainerSettings, TrainingBatch, compute_candidate_logits
from holo.intension.trainer import train_network, use_training_driver


class MeanModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.zeros(()))

    def compute_loss(self, batch):
        return (batch - self.value).square().mean()


@pytest.mark.parametrize(("batches", "steps"), [([], 5), ([torch.ones(2)], 0)])
def test_train_network_keeps_weights_without_batches_or_steps(batches, steps):
    assert (
        train_network(network := MeanModel(), batches, TrainerSettings(steps), OptimizerHyperparameters())
        == 0
    )
    assert network.value == 0


def test_lightning_driver_ignores_slurm_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "4")
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another job")
    with use_training_driver(LightningDriver()):
        train_network(network := MeanModel(), [torch.ones(2)], TrainerSettings(), OptimizerHyperparameters())
    assert network.value.item() == pytest.approx(1, abs=0.05)


def test_lightning_driver_runs_loggers_and_callbacks(tmp_path):
    steps = []
    callback = LambdaCallback(on_train_batch_end=lambda *arguments: steps.append(arguments[-1]))
    with use_training_driver(LightningDriver({"logger": CSVLogger(tmp_path), "callbacks": [callback]})):
        train_network(MeanModel(), [torch.ones(2)], TrainerSettings(5), OptimizerHyperparameters())
    losses = pd.read_csv(next(tmp_path.rglob("metrics.csv")))["MeanModel/loss"]
    assert steps == [0, 1, 2, 3, 4] and len(losses) == 5
    assert losses[0] == 1 and losses.is_monotonic_decreasing


def test_both_drivers_fit_the_same_model():
    table = make_orders(300, 1).dirty

    def fit_model():
        settings = {"inference.rounds": 1, "trainer.steps": 10, "detection.steps": 10}
        cleaner = holo.Cleaner(settings=settings, device="cpu").fit(table)
        checkpoint = cleaner.checkpoint_
        weights = checkpoint.detection_model.classifier.network.weights
        return weights | {"intension": checkpoint.model.intension_weights}, cleaner.inspect(table).cells

    expected_weights, expected_cells = fit_model()
    with use_training_driver(LightningDriver()):
        weights, cells = fit_model()
    torch.testing.assert_close(weights, expected_weights)
    pd.testing.assert_frame_equal(cells, expected_cells)
    assert len(cells) > 20


@pytest.mark.parametrize("seed", range(3))
def test_blocked_logits_match_brute_force(seed):
    rng = torch.Generator().manual_seed(seed)
    columns = 2 * torch.randint(3, (50,), generator=rng)  # odd columns have no cell
    cell_indices = torch.randint(50, (400,), generator=rng)
    features, log_priors, weights = (
        torch.randn(shape, generator=rng) for shape in ((400, 7), (400,), (6, 7))
    )
    batch = TrainingBatch.from_candidates(
        features, log_priors, cell_indices, log_priors, columns, torch.ones(50)
    )
    expected = log_priors + (weights[columns[cell_indices]] * features).sum(1)
    torch.testing.assert_close(batch.compute_logits(weights), expected)
    logits = compute_candidate_logits(weights, features, log_priors, columns[cell_indices])
    torch.testing.assert_close(logits, expected)


def test_unknown_trainer_argument_raises_input_error():
    with use_training_driver(LightningDriver({"loger": 1})), pytest.raises(holo.InputError, match="loger"):
        train_network(MeanModel(), [torch.ones(2)], TrainerSettings(), OptimizerHyperparameters())
