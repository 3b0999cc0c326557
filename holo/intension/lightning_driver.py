"""The `TrainingDriver` of the Hydra scripts: a Lightning `Trainer`, with its loggers and callbacks."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

import pytorch_lightning as lightning
import torch
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn

from holo.errors import InputError
from holo.intension.hyperparameters import OptimizerHyperparameters
from holo.intension.model import TrainerSettings
from holo.intension.trainer import ADAM_EPSILON


class _TrainingModule(lightning.LightningModule):
    def __init__(
        self, network: nn.Module, settings: TrainerSettings, params: OptimizerHyperparameters
    ) -> None:
        super().__init__()
        self.network, self.settings, self.params = network, settings, params
        self.losses: list[Tensor] = []
        self.sigterm_handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self) -> None:
        # Lightning's handler would end a terminated run with exit status 0.
        _restore_signal_handler(signal.SIGTERM, self.sigterm_handler)
        if self.trainer.received_sigterm:
            signal.raise_signal(signal.SIGTERM)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # batches are already on the device

    def training_step(self, batch: Any) -> Tensor:
        loss = self.network.compute_loss(batch)  # type: ignore[operator]
        self.losses.append(loss.detach())
        if not self.trainer.barebones:
            self.log(f"{type(self.network).__name__}/loss", loss, batch_size=1)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(
            self.parameters(),
            self.settings.learning_rate,
            betas=(self.params.first_moment_decay, self.params.second_moment_decay),
            eps=ADAM_EPSILON,
        )
        scheduler = torch.optim.lr_scheduler.LinearLR(
            optimizer, 1, self.params.final_learning_rate_factor, self.settings.steps
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@dataclass(frozen=True)
class LightningDriver:
    """Runs one `Trainer` for each network and EM round, on the device of the network.

    `trainer_arguments` are keyword arguments of `Trainer`, such as `logger`, `callbacks` and `profiler`.
    """

    trainer_arguments: Mapping[str, Any] = field(default_factory=dict)

    def __call__(
        self,
        network: nn.Module,
        batches: Iterable[Any],
        settings: TrainerSettings,
        params: OptimizerHyperparameters,
    ) -> list[Tensor]:
        device = next(network.parameters()).device
        module = _TrainingModule(network, settings, params)
        # Under SLURM, Lightning resumes from any job's checkpoint in its root directory.
        with _isolate_lightning(), TemporaryDirectory() as empty_directory:
            defaults: dict[str, Any] = {
                "accelerator": device.type,
                "devices": [device.index or 0] if device.type == "cuda" else 1,
                "max_epochs": 1,
                "default_root_dir": empty_directory,
                "plugins": [LightningEnvironment()],  # never join a cluster job
                "barebones": not self.trainer_arguments,
                "logger": False,
                "log_every_n_steps": 1 if self.trainer_arguments else 0,
                "enable_checkpointing": False,
                "enable_progress_bar": False,
                "enable_model_summary": False,
            }
            try:
                trainer = lightning.Trainer(**defaults | dict(self.trainer_arguments))
            except (TypeError, ValueError, MisconfigurationException) as error:
                raise InputError(f"Lightning rejects the arguments of its Trainer: {error}") from None
            trainer.fit(module, batches)
        network.to(device)  # Lightning leaves it on the CPU
        return module.losses


@contextmanager
def _isolate_lightning() -> Iterator[None]:
    """Suppress Lightning's logs and warnings, and undo its conversion of KeyboardInterrupt to SystemExit."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels, handler = [logger.level for logger in loggers], signal.getsignal(signal.SIGINT)
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except SystemExit as exit_error:
        if isinstance(exit_error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    finally:
        _restore_signal_handler(signal.SIGINT, handler)
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _restore_signal_handler(signal_number: signal.Signals, handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal_number, handler)
