"""Key prefixes, which nest one model's arrays in another's."""

from earmark_core.arrays import Arrays


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Rename every key to "{prefix}.{key}".

    Parameters
    ----------
    prefix : str
        Must not contain a period.
    arrays : dict of str to ndarray

    Returns
    -------
    dict of str to ndarray
        The same arrays, not copied.
    """
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def extract_prefixed(prefix: str, arrays: Arrays) -> Arrays:
    """Select the arrays under a prefix; the inverse of `add_prefix`.

    Parameters
    ----------
    prefix : str
    arrays : dict of str to ndarray

    Returns
    -------
    dict of str to ndarray
        The matching arrays, with the prefix removed from their keys.
    """
    return {name.partition(".")[2]: array for name, array in arrays.items() if name.startswith(f"{prefix}.")}


def exclude_prefixed(prefix: str, arrays: Arrays) -> Arrays:
    """Select the arrays that are not under a prefix.

    Parameters
    ----------
    prefix : str
    arrays : dict of str to ndarray

    Returns
    -------
    dict of str to ndarray
        The other arrays, with unchanged keys.
    """
    return {name: array for name, array in arrays.items() if not name.startswith(f"{prefix}.")}
