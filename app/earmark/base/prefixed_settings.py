"""Reading of an optional feature's settings, whose environment variables share a prefix."""

from pydantic import ValidationError
from pydantic_settings import BaseSettings, SettingsError

from earmark.base.errors import StartupError


def read_prefixed_settings[SettingsT: BaseSettings](settings_class: type[SettingsT], json_name: str) -> SettingsT:
    """Return the settings, or raise `StartupError` with the first invalid variable's name.

    `json_name` is the one variable that holds JSON, without its prefix.
    """
    env_prefix = settings_class.model_config["env_prefix"]
    try:
        return settings_class()
    except SettingsError as error:
        raise StartupError(f"{env_prefix}{json_name} is not valid JSON: {error.__cause__}") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        message = first_error["msg"].removeprefix("Value error, ")
        if location := [str(part) for part in first_error["loc"]]:
            message = f"{'.'.join([location[0].upper(), *location[1:]])}: {message}"
        raise StartupError(env_prefix + message) from None
