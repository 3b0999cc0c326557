"""The file from which an interrupted fit resumes."""

from contextlib import suppress
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from holo.cleaning.fit import FitConfig, TrainingData
from holo.cleaning.model_format import RESUME_FORMAT
from holo.errors import InputError
from holo.inference.em import TrainingCheckpoint
from holo.inference.shards import Shard
from holo.io.output_directory import write_atomically
from holo.tensor_ops import resolve_device


class FileCheckpointStore:
    """A `CheckpointStore` whose file name hashes all inputs of the fit, so only an identical fit resumes."""

    def __init__(self, directory: Path, data: TrainingData, config: FitConfig) -> None:
        vocabulary, self.device = data.vocabulary, resolve_device(config.settings.device)
        fit_inputs = (
            version("holo-cleaning"),
            vocabulary.column_names,
            config.build_rules(data.supervision, data.constraints).to_lines(),
            config.columns,
            config.settings,
            self.device,
        )
        digest = sha256(repr((fit_inputs, vocabulary.texts.tolist())).encode())
        digest.update(data.shards.map_sum(_hash_shard))
        self.path = directory / f"{digest.hexdigest()[:32]}.round"
        self.notes: list[str] = []

    def load_checkpoint(self) -> TrainingCheckpoint | None:
        with suppress(InputError):  # the file is missing or corrupt
            checkpoint = RESUME_FORMAT.read_file(self.path, self.device)
            self.notes.append(f"Resumed an interrupted fit after round {len(checkpoint.state.losses)}")
            return checkpoint
        return None

    def save_checkpoint(self, checkpoint: TrainingCheckpoint) -> None:
        with suppress(OSError):  # write_atomically reports the failure
            self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, RESUME_FORMAT.to_bytes(checkpoint))

    def delete_checkpoint(self) -> None:
        self.path.unlink(missing_ok=True)


def _hash_shard(shard: Shard) -> bytes:
    digest = sha256()
    for matrix in (shard.codes, shard.is_known_correct, shard.is_known_error):
        digest.update(matrix.contiguous().cpu().numpy().data)
    return digest.digest()
