"""The adapters by name. A new adapter is one file and one line here."""

from earmark.base.errors import StartupError
from earmark.base.settings import Settings
from earmark.streaming.adapters.asterisk import AsteriskAdapter
from earmark.streaming.adapters.audiohook import AudioHookAdapter
from earmark.streaming.adapters.base import TelephonyAdapter
from earmark.streaming.adapters.freeswitch import FreeSwitchAdapter
from earmark.streaming.adapters.jambonz import JambonzAdapter

ADAPTERS: dict[str, type[TelephonyAdapter]] = {
    "asterisk": AsteriskAdapter,
    "audiohook": AudioHookAdapter,
    "freeswitch": FreeSwitchAdapter,
    "jambonz": JambonzAdapter,
}


def load_enabled_adapters(settings: Settings) -> dict[str, type[TelephonyAdapter]]:
    """Return the adapters that `telephony_adapters` names. Raise `StartupError` for an invalid configuration."""
    names = settings.telephony_adapters.replace(",", " ").split()
    for name in names:
        if name not in ADAPTERS:
            raise StartupError(f"EARMARK_TELEPHONY_ADAPTERS: {name!r} is not one of {', '.join(ADAPTERS)}.")
        ADAPTERS[name].validate_settings(settings)
    return {name: ADAPTERS[name] for name in names}
