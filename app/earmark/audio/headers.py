"""Detection and repair of incorrect size fields that FFmpeg would trust."""

import re

MAX_BOXES = 2**16
MAX_INDEXED_SAMPLES = 2**25  # over ten minutes of PCM at 48 kHz, for which an MP4 index counts every sample
_COUNT_OFFSETS = {b"stsz": 12, b"stz2": 12, b"trun": 8}


def has_understated_data_size(wav: bytes) -> bool:
    """Return whether samples, not chunks or tags, follow the declared end of the data, as after a recorder crash."""
    offset = 12
    for _ in range(64):
        chunk_id = wav[offset : offset + 4]
        chunk_size = int.from_bytes(wav[offset + 4 : offset + 8], "little")
        offset += 8 + chunk_size
        if chunk_id == b"data":
            trailing_bytes = wav[offset : offset + 9].removeprefix(b"\0" * (chunk_size % 2))
            next_chunk_size = int.from_bytes(trailing_bytes[4:8], "little")
            is_chunk = trailing_bytes[:3].isalnum() and next_chunk_size <= len(wav) - offset
            is_tag = trailing_bytes.startswith((b"ID3", b"TAG", b"APET", b"_PMX"))
            return len(trailing_bytes) >= 8 and not is_chunk and not is_tag
        offset += chunk_size % 2
    return False


def repair_aiff_sizes(aiff: bytes) -> bytes:
    """Fill in the sizes that a recorder leaves at zero until it finishes."""
    ssnd_offset = aiff.find(b"SSND\0\0\0\0", 0, 4096)
    if ssnd_offset < 0:
        return aiff
    form_size = (len(aiff) - 8).to_bytes(4)
    ssnd_size = (len(aiff) - ssnd_offset - 8).to_bytes(4)
    return b"".join([b"FORM", form_size, aiff[8 : ssnd_offset + 4], ssnd_size, aiff[ssnd_offset + 8 :]])


def has_oversized_mp4_index(data: bytes) -> bool:
    """Return whether an MP4 index declares far more samples than `data` has bytes.

    FFmpeg allocates memory for every declared sample when it opens the file.
    """
    if not data[4:8].isalpha() or b"moov" not in data:
        return False
    boxes, offset = [], 0
    for _ in range(MAX_BOXES):
        box_size = int.from_bytes(data[offset : offset + 4])
        if box_size == 1:
            box_size = int.from_bytes(data[offset + 8 : offset + 16])
        if box_size < 8:
            break
        if data[offset + 4 : offset + 8] != b"mdat":  # encoded audio can contain a box name by chance
            boxes.append(data[offset : offset + box_size])
        offset += box_size
    index = b"".join([*boxes, b"" if data[offset + 4 : offset + 8] == b"mdat" else data[offset:]])
    box_matches = re.finditer(b"|".join(_COUNT_OFFSETS), index)
    count_offsets = (match.start() + _COUNT_OFFSETS[match[0]] for match in box_matches)
    n_samples = sum(int.from_bytes(index[start : start + 4]) for start in count_offsets)
    return b"cmov" in index or n_samples > min(4 * len(data), MAX_INDEXED_SAMPLES)  # cmov: a compressed index
