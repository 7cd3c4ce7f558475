"""Registry of front ends, keyed by the name after the colon in a method such as `vq:lar`."""

from earmark_core.features.base import FrontEnd
from earmark_core.features.lpc import Acw, ImpulseResponse, Lar, LogAreas, Lpc, Lpcc, Lsf, Parcor, Pfcms, Pfl
from earmark_core.features.mfcc import FilterBank, Mfcc

FRONT_ENDS: dict[str, type[FrontEnd]] = {
    "mfcc": Mfcc,
    "filterbank": FilterBank,
    "lpc": Lpc,
    "parcor": Parcor,
    "lar": Lar,
    "lsf": Lsf,
    "lpcc": Lpcc,
    "acw": Acw,
    "pfl": Pfl,
    "pfcms": Pfcms,
    "areas": LogAreas,
    "impulse": ImpulseResponse,
}
