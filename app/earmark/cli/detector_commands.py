"""Command-line definition of `earmark train-detector`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from earmark.cli.exit_codes import CommandError, ExitCode

commands = typer.Typer(rich_markup_mode=None)


@commands.command(name="train-detector")
def run_train_detector_command(
    output: Annotated[Path, Argument(help="The .safetensors file to write, for EARMARK_SYNTHETIC_DETECTOR.")],
    genuine: Annotated[
        list[Path],
        Option(exists=True, file_okay=False, help="Real speakers, each a file or a subdirectory. Repeatable."),
    ],
    synthetic: Annotated[
        list[Path], Option(exists=True, file_okay=False, help="Speech of one synthesizer. Repeatable.")
    ],
    noise: Annotated[Path | None, Option(help="Recorded noises, used beside synthetic ones.")] = None,
    rooms: Annotated[Path | None, Option(help="Room impulse responses, used beside synthetic ones.")] = None,
    fine_tune: Annotated[bool, Option(help="Start from the built-in detector's weights.")] = False,
    false_alarm_rate: Annotated[float, Option(help="On the held-out genuine speakers.")] = 0.005,
    examples: Annotated[
        int, Option(min=1, max=100_000, help="Excerpts of each class; about 0.4 MB of memory each.")
    ] = 2400,
    steps: Annotated[int, Option(min=1)] = 4000,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Train the synthetic speech detector on your own examples."""
    if not find_spec("torch"):
        message = "Training requires the `train` extra. In a checkout, run: pip install '.[train]'"
        raise CommandError(ExitCode.USAGE, message)

    from earmark_recipe.synthetic_speech.train import train_detector

    try:
        train_detector(
            genuine,
            synthetic,
            output,
            n_examples=examples,
            n_steps=steps,
            false_alarm_rate=false_alarm_rate,
            noise_directory=noise,
            room_directory=rooms,
            fine_tune=fine_tune,
            seed=seed,
            report_progress=typer.echo,
        )
    except ValueError as error:
        raise CommandError(ExitCode.USAGE, str(error)) from error
