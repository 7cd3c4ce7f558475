"""Train the built-in network on a directory of speakers: `python -m earmark_recipe.train FOLDER OUT`."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import safetensors.numpy
import safetensors.torch
import torch
import typer
from safetensors import SafetensorError

from earmark.engines.builtin import BUNDLED_WEIGHTS_PATH, load_builtin_embedder
from earmark_core.arrays import Floats
from earmark_recipe.corpus import read_speakers, read_waveforms
from earmark_recipe.model import SpeakerNetwork
from earmark_recipe.sampling import ExampleSampler
from earmark_recipe.trainer import Trainer

DEFAULT_STEPS, DEFAULT_BATCH_SIZE = 9000, 64
# Fine-tuning takes small steps and distills from the initial network, which limits forgetting.
FINE_TUNING_LR_SCALE = 0.03


def train_network(
    speaker_directory: Path,
    output_path: Path,
    *,
    noise_directory: Path | None = None,
    impulse_response_directory: Path | None = None,
    initial_weights_path: Path | None = None,
    seed: int = 0,
    steps: int = DEFAULT_STEPS,
    batch_size: int = DEFAULT_BATCH_SIZE,
    bfloat16: bool = False,
    save_every: int = 100,
    report_progress: Callable[[str], None] = print,
) -> None:
    """Train on `speaker_directory`, and write weights for `load_builtin_embedder` to `output_path`.

    Training runs on a CUDA device if there is one. With `initial_weights_path`, those weights are fine-tuned.

    A checkpoint beside `output_path` is saved every `save_every` steps and deleted on completion. A call with the same
    arguments resumes from it, and on a CPU produces the same weights. Invalid input raises `ValueError`.
    """
    if steps < 1 or save_every < 1:
        raise ValueError(f"steps and save_every must be at least 1, got {steps=} and {save_every=}")
    if batch_size < 2:
        raise ValueError(f"batch_size must be at least 2, got {batch_size}")
    if not 0 <= seed < 2**63:
        raise ValueError(f"seed must be between 0 and 2^63 − 1, got {seed}")
    if output_path.is_dir() or not output_path.parent.is_dir():
        raise ValueError(f"output_path must be a file in an existing directory, got {output_path}")
    initial_embedder = load_builtin_embedder(initial_weights_path) if initial_weights_path else None
    waveform_sets = (
        read_speakers(speaker_directory),
        read_waveforms(noise_directory),
        read_waveforms(impulse_response_directory),
    )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sampler, generator = ExampleSampler(*waveform_sets, seed, device), torch.Generator().manual_seed(seed)
    initial_weights = initial_embedder.network.weights if initial_embedder else None

    def build_network() -> SpeakerNetwork:
        network = SpeakerNetwork(generator)
        if initial_weights:
            network.import_weights(initial_weights)
        return network.to(device)

    trainer = Trainer(
        build_network(),
        sampler.n_classes,
        steps,
        generator,
        bfloat16=bfloat16,
        lr_scale=FINE_TUNING_LR_SCALE if initial_weights else 1.0,
        teacher=build_network() if initial_weights else None,
    )
    initial_digest = initial_embedder and initial_embedder.digest
    run_hash = _compute_run_hash(waveform_sets, seed, steps, batch_size, bfloat16, initial_digest)
    checkpoint_path = output_path.with_name(f"{output_path.name}.checkpoint")
    if checkpoint_path.exists():
        trainer.load_state(_read_checkpoint(checkpoint_path, run_hash))
    report_progress(f"{len(waveform_sets[0])} speakers, on {device}, from step {trainer.n_completed_steps} of {steps}")
    while trainer.n_completed_steps < steps:
        losses = [
            trainer.train_step(*sampler.sample_batch(batch_size, step))
            for step in range(trainer.n_completed_steps, min(trainer.n_completed_steps + save_every, steps))
        ]
        _write_atomically(checkpoint_path, safetensors.torch.save(trainer.get_state() | {"run": run_hash}))
        report_progress(f"step {trainer.n_completed_steps} of {steps}: loss {torch.stack(losses).mean():.2f}")
    _write_atomically(output_path, safetensors.numpy.save(trainer.network.export_weights()))
    checkpoint_path.unlink()
    report_progress(f"stopped after all {steps} steps, and wrote {output_path}")


def _compute_run_hash(waveform_sets: Sequence[Sequence[Floats]], *settings: object) -> torch.Tensor:
    lengths = [[len(waveform) for waveform in waveforms] for waveforms in waveform_sets]
    digest = hashlib.sha256(repr((settings, lengths)).encode())
    for waveforms in waveform_sets:
        for waveform in waveforms:
            digest.update(waveform.tobytes())
    return torch.tensor(list(digest.digest()))


def _read_checkpoint(path: Path, run_hash: torch.Tensor) -> dict[str, torch.Tensor]:
    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except SafetensorError as error:
        raise ValueError(f"checkpoint {path} is corrupt; delete it to restart training") from error
    if "run" not in tensors or not torch.equal(tensors["run"], run_hash):
        raise ValueError(
            f"checkpoint {path} is for other recordings or settings; restore them, or delete it to restart"
        )
    return tensors


def _write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` by a rename, so that an interruption leaves the previous file intact."""
    temporary_path = path.with_name(f"{path.name}.partial")
    temporary_path.write_bytes(data)
    temporary_path.replace(path)


def main(
    folder: Annotated[Path, typer.Argument(help="Speakers, each a sub-folder or a single file")],
    out: Annotated[Path, typer.Argument(help="The weights file to write")],
    noise: Annotated[Path | None, typer.Option(help="Recorded noises, used beside synthetic ones")] = None,
    rooms: Annotated[Path | None, typer.Option(help="Room impulse responses, used beside synthetic ones")] = None,
    seed: int = 0,
    steps: int = DEFAULT_STEPS,
    bfloat16: Annotated[bool, typer.Option(help="Faster with a GPU, AVX512-BF16 or AMX; else far slower")] = False,
    batch_size: Annotated[int, typer.Option(help="Examples per step")] = DEFAULT_BATCH_SIZE,
    fine_tune: Annotated[bool, typer.Option(help="Start from the bundled weights")] = False,
) -> None:
    """Train the built-in speaker network. Run the same command again to resume."""
    try:
        train_network(
            folder,
            out,
            noise_directory=noise,
            impulse_response_directory=rooms,
            initial_weights_path=BUNDLED_WEIGHTS_PATH if fine_tune else None,
            seed=seed,
            steps=steps,
            batch_size=batch_size,
            bfloat16=bfloat16,
            report_progress=typer.echo,
        )
    except (ValueError, OSError) as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    typer.run(main)
