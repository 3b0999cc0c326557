"""Train any module that has a `compute_loss(batch)` method, with Adam and a linearly decaying learning rate.

The default driver is a plain loop, because importing Lightning and `torch.optim` takes longer than a fit of a
small table. `holo.intension.lightning_driver` runs the same steps in a Lightning `Trainer`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from holo.intension.hyperparameters import OptimizerHyperparameters
from holo.intension.model import TrainerSettings

ADAM_EPSILON = 1e-12  # added to the denominator of each update

# Takes one optimizer step for each batch, and returns the loss of each step.
type TrainingDriver = Callable[
    [nn.Module, Iterable[Any], TrainerSettings, OptimizerHyperparameters], list[Tensor]
]


def run_adam_steps(
    network: nn.Module, batches: Iterable[Any], settings: TrainerSettings, params: OptimizerHyperparameters
) -> list[Tensor]:
    """The default `TrainingDriver`. Its updates equal those of `torch.optim.Adam` with `LinearLR`."""
    parameters, losses = list(network.parameters()), []
    moments = [(torch.zeros_like(parameter), torch.zeros_like(parameter)) for parameter in parameters]
    first_decay, second_decay = params.first_moment_decay, params.second_moment_decay
    for step, batch in enumerate(batches, 1):
        loss = network.compute_loss(batch)  # type: ignore[operator]
        gradients = torch.autograd.grad(loss, parameters)
        losses.append(loss.detach())
        schedule_factor = 1 - (1 - params.final_learning_rate_factor) * (step - 1) / settings.steps
        step_size = settings.learning_rate * schedule_factor / (1 - first_decay**step)
        for parameter, gradient, (mean, mean_square) in zip(parameters, gradients, moments, strict=True):
            mean.lerp_(gradient, 1 - first_decay)
            mean_square.mul_(second_decay).addcmul_(gradient, gradient, value=1 - second_decay)
            scale = (mean_square.sqrt() / (1 - second_decay**step) ** 0.5).add_(ADAM_EPSILON)
            parameter.detach().addcdiv_(mean, scale, value=-step_size)
    return losses


_current_driver = ContextVar[TrainingDriver]("training_driver", default=run_adam_steps)


@contextmanager
def use_training_driver(driver: TrainingDriver) -> Iterator[None]:
    """Make `train_network` use `driver` in the calling thread."""
    token = _current_driver.set(driver)
    try:
        yield
    finally:
        _current_driver.reset(token)


@torch.enable_grad()
def train_network(
    network: nn.Module, batches: Sequence[Any], settings: TrainerSettings, params: OptimizerHyperparameters
) -> float:
    """Train `network` in place. Return the mean loss of the last pass over `batches`, or 0."""
    if not batches or not settings.steps:
        return 0
    losses = _current_driver.get()(network, islice(cycle(batches), settings.steps), settings, params)
    return float(torch.stack(losses[-len(batches) :]).mean())
