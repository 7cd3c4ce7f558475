"""Serialization of models as encrypted safetensors."""

from dataclasses import asdict
from itertools import groupby

import numpy as np
from safetensors.numpy import load, save

from earmark.base.ids import Id
from earmark.encryption.cipher import EnvelopeCipher
from earmark_core.arrays import Arrays
from earmark_core.classifiers.base import EnrollmentFeatures, Model
from earmark_core.decision.subsystems import Subsystem, SubsystemConfig, build_subsystem
from earmark_core.decision.trials import Trials

EMBEDDINGS_KEY = "embeddings"  # stored like a speaker model, so that a refit need not run the network again


def encrypt_arrays(cipher: EnvelopeCipher, arrays: Arrays, owner_id: Id) -> bytes:
    # safetensors ignores strides, so a transposed array must be copied to row-major order.
    return cipher.encrypt_value(save({name: np.asarray(array, order="C") for name, array in arrays.items()}), owner_id)


def decrypt_arrays(cipher: EnvelopeCipher, ciphertext: bytes, owner_id: Id) -> Arrays:
    return load(cipher.decrypt_value(ciphertext, owner_id))


def serialize_subsystem(subsystem: Subsystem) -> Arrays:
    """Flatten everything except the enrolled speakers' models, which are stored separately."""
    # The prefixes "group", "trials" and "decoyNNN" are part of the stored format.
    parts = {"group": subsystem.model.background_model, "trials": asdict(subsystem.trials)}
    parts |= {f"decoy{index:03}": speaker_model for index, speaker_model in enumerate(subsystem.pseudo_impostors)}
    return {f"{part}/{name}": array for part, arrays in parts.items() for name, array in arrays.items()}


def deserialize_subsystem(subsystem_config: SubsystemConfig, shared_arrays: Arrays) -> Subsystem:
    """Invert `serialize_subsystem`. The result has no enrolled speakers."""
    parts: dict[str, Arrays] = {"group": {}}
    for key, array in sorted(shared_arrays.items()):
        part, name = key.split("/", 1)
        parts.setdefault(part, {})[name] = array
    model = Model(parts.pop("group"), [])
    trials = Trials(**parts.pop("trials"))
    return build_subsystem(subsystem_config, model, list(parts.values()), trials)


def serialize_enrollment(enrollment: EnrollmentFeatures) -> Arrays:
    """Key the frames by "clip/variant", where variant 0 is the clip and the others are its augmented copies."""
    clip_variants = (
        [clip, *augmented_copies]
        for clip, augmented_copies in zip(enrollment.clips, enrollment.augmentations, strict=True)
    )
    return {
        f"{clip_index:03}/{variant_index:02}": frames
        for clip_index, variants in enumerate(clip_variants)
        for variant_index, frames in enumerate(variants)
    }


def deserialize_enrollment(arrays: Arrays) -> EnrollmentFeatures:
    """Invert `serialize_enrollment`."""
    clip_variants = [
        [arrays[key] for key in keys] for _, keys in groupby(sorted(arrays), lambda key: key.split("/")[0])
    ]
    return EnrollmentFeatures([variants[0] for variants in clip_variants], [variants[1:] for variants in clip_variants])
