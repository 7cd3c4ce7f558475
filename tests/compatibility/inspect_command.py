"""Print the help texts, settings and built-in weights' shapes of the installed `earmark` command, as JSON.

It runs as a script and calls the console-script entry point repeatedly, so the program is imported only once and no
module name is assumed.
"""

import contextlib
import importlib
import io
import json
import re
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import MagicMock

from pydantic_settings import BaseSettings
from safetensors.numpy import load_file

(ENTRY_POINT,) = entry_points(group="console_scripts", name="earmark")
HOST_DEPENDENT_SETTINGS = {"EARMARK_CORES", "EARMARK_PROCESSES"}


class TorchStubImporter:
    """Stands in for PyTorch, an optional dependency that `earmark train --help` imports but does not use."""

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if "torch" in name.split(".")[:2] else None

    def create_module(self, _):
        return None

    def exec_module(self, module):
        module.__getattr__ = partial(getattr, MagicMock(Module=object, Optimizer=object))


def run_command(*arguments):
    sys.argv = ["earmark", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        ENTRY_POINT.load()()
    return output.getvalue()


def collect_help(*command):
    text = run_command(*command, "--help")
    texts = {" ".join(["earmark", *command]): text}
    for name in re.findall(r"^  (\S+)", text.partition("\nCommands:\n")[2], re.MULTILINE):
        texts |= collect_help(*command, name)
    return texts


def collect_settings():
    defaults = {}
    for settings_class in BaseSettings.__subclasses__():
        if settings_class.model_config["env_prefix"] == "EARMARK_":
            for name, value in settings_class().model_dump(mode="json", by_alias=False).items():
                variable = (settings_class.model_fields[name].validation_alias or f"EARMARK_{name}").upper()
                if isinstance(value, str):
                    value = value.replace(str(Path.home()), "~")
                defaults[variable] = "host-dependent" if variable in HOST_DEPENDENT_SETTINGS else value
    return defaults


def collect_tensor_shapes():
    package_directory = Path(sys.modules[ENTRY_POINT.module.partition(".")[0]].__file__).parent
    (path,) = package_directory.rglob("builtin.safetensors")
    return {name: f"{tensor.dtype}{list(tensor.shape)}" for name, tensor in sorted(load_file(path).items())}


if __name__ == "__main__":
    run_command("migrate")  # imports the settings, which --help need not do
    importlib.import_module("scipy.signal")  # SciPy inspects PyTorch's types at import, if PyTorch is loaded
    sys.meta_path.insert(0, TorchStubImporter())
    help_texts = collect_help()
    print(json.dumps({"help": help_texts, "settings": collect_settings(), "weights": collect_tensor_shapes()}))
