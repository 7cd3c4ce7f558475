"""Resolution of a method name such as `vq:lar` and a group's parameters into a complete `MethodSpec`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from earmark.base.errors import ApiError, ErrorCode, format_validation_errors
from earmark_core.classifier_registry import CLASSIFIERS
from earmark_core.classifiers.base import Classifier
from earmark_core.classifiers.cosine import AdaptedCosine
from earmark_core.classifiers.wrappers import (
    AffineMappedClassifier,
    CohortNormalizedClassifier,
    LeaveOneFoldOutClassifier,
)
from earmark_core.features.base import FrontEnd
from earmark_core.features.registry import FRONT_ENDS
from earmark_core.passphrase.phrase import PhraseVerifier

NETWORK_NAMES = ("neural", "builtin")
PHRASE = "phrase"
ALL_CLASSIFIERS: dict[str, type[Classifier]] = {**CLASSIFIERS, "cosine": AdaptedCosine, PHRASE: PhraseVerifier}
METHOD_NAME_PATTERN = re.compile(r"(?P<classifier>[^:]+)(:(?P<front_end>[^:]+))?(:(?P<part>[1-9])of(?P<parts>[2-9]))?")


class CommonParameters(BaseModel):
    """Parameters that every classifier accepts in addition to its own."""

    model_config = ConfigDict(extra="allow")

    preset: Literal["best", "paper"] = "best"
    features: dict[str, Any] = {}
    affine_mapping: dict[str, Any] | None = None
    cohort_normalisation: dict[str, Any] | None = None


@dataclass(frozen=True)
class MethodSpec:
    """A method with every parameter explicit.

    It is stored with each model, so that scores do not change when a later release changes a default.
    """

    classifier: str
    parameters: dict[str, Any]
    front_end: str  # a name in FRONT_ENDS or NETWORK_NAMES
    features: dict[str, Any]  # the front end's parameters, or the network's digest
    affine_mapping: dict[str, Any] | None = None
    cohort_normalisation: dict[str, Any] | None = None
    leave_out: list[int] | None = None  # [part, parts]: the fold of each speaker's clips to omit, for data diversity

    def build_front_end(self) -> FrontEnd:
        return _validate_parameters(FRONT_ENDS[self.front_end], self.features)

    def build_classifier(self) -> Classifier:
        classifier = _validate_parameters(ALL_CLASSIFIERS[self.classifier], self.parameters)
        if self.affine_mapping is not None:
            classifier = AffineMappedClassifier(inner=classifier, **self.affine_mapping)
        if self.cohort_normalisation is not None:
            classifier = CohortNormalizedClassifier(inner=classifier, **self.cohort_normalisation)
        if self.leave_out:
            classifier = LeaveOneFoldOutClassifier(inner=classifier, part=self.leave_out[0], parts=self.leave_out[1])
        return classifier


get_type_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def _validate_parameters[T](target_class: type[T], values: Mapping[str, Any]) -> T:
    return get_type_adapter(target_class).validate_python(values)


def canonicalize_method_name(name: str) -> str:
    """Validate `name` and add the default front end, so that `vq` becomes `vq:mfcc`."""
    if name in NETWORK_NAMES:
        return name
    name_match = METHOD_NAME_PATTERN.fullmatch(name)
    if (
        not name_match
        or name_match["classifier"] not in CLASSIFIERS
        or (name_match["part"] or "") > (name_match["parts"] or "")
    ):
        known_names = ", ".join([*NETWORK_NAMES, *sorted(CLASSIFIERS)])
        detail = f"There is no engine or classifier {name!r}. Choose from: {known_names}."
        raise ApiError(ErrorCode.UNKNOWN_ENGINE, detail)
    front_end = name_match["front_end"] or "mfcc"
    if front_end not in FRONT_ENDS:
        detail = f"There are no features {front_end!r}. Choose from: {', '.join(FRONT_ENDS)}."
        raise ApiError(ErrorCode.UNKNOWN_ENGINE, detail)
    fold_suffix = f":{name_match['part']}of{name_match['parts']}" if name_match["part"] else ""
    return f"{name_match['classifier']}:{front_end}{fold_suffix}"


def build_method_spec(name: str, parameters: Mapping[str, Mapping[str, Any]], *, passphrase: bool) -> MethodSpec:
    """Build the spec of a canonical `name`. `parameters["vq"]` applies to every `vq:…`; `"vq:lar"` overrides it."""
    name_parts = name.split(":")
    overrides: dict[str, Any] = {}
    for depth in range(1, len(name_parts) + 1):
        overrides |= parameters.get(":".join(name_parts[:depth]), {})
    try:
        if name in NETWORK_NAMES:
            return MethodSpec("cosine", asdict(_validate_parameters(AdaptedCosine, overrides)), name, {})
        return _build_classifier_spec(name_parts, CommonParameters.model_validate(overrides), passphrase=passphrase)
    except ValidationError as error:
        detail = f"Parameters of {name}: {format_validation_errors(error.errors())}"
        raise ApiError(ErrorCode.INVALID_PARAMETERS, detail) from None


def _build_classifier_spec(
    name_parts: list[str], common_parameters: CommonParameters, *, passphrase: bool
) -> MethodSpec:
    classifier_class = ALL_CLASSIFIERS[name_parts[0]]
    front_end_class = FRONT_ENDS[name_parts[1]]
    if classifier_class.needs_passphrase and not passphrase:
        detail = f"The classifier {name_parts[0]} is text-dependent, so it requires mode: passphrase."
        raise ApiError(ErrorCode.NEEDS_PASSPHRASE, detail)
    preset = dict(classifier_class.paper) if common_parameters.preset == "paper" else {}
    default_features = preset.pop("features", classifier_class.features)
    if passphrase:
        preset |= _filter_known_fields(classifier_class, {"topology": "left-to-right"})
    classifier = _validate_parameters(classifier_class, preset | (common_parameters.model_extra or {}))
    front_end_parameters = _filter_known_fields(front_end_class, default_features) | common_parameters.features

    def dump_wrapper_parameters(wrapper: type[Classifier], overrides: dict[str, Any] | None) -> dict[str, Any] | None:
        if overrides is None:
            return None
        return _dump_parameters(_validate_parameters(wrapper, overrides | {"inner": classifier}))

    return MethodSpec(
        name_parts[0],
        _dump_parameters(classifier),
        name_parts[1],
        _dump_parameters(_validate_parameters(front_end_class, front_end_parameters)),
        dump_wrapper_parameters(AffineMappedClassifier, common_parameters.affine_mapping),
        dump_wrapper_parameters(CohortNormalizedClassifier, common_parameters.cohort_normalisation),
        [int(number) for number in name_parts[2].split("of")] if name_parts[2:] else None,
    )


def _filter_known_fields(target_class: type[Classifier | FrontEnd], values: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(target_class) if field.name in values}


def _dump_parameters(parameters: Classifier | FrontEnd) -> dict[str, Any]:
    return get_type_adapter(type(parameters)).dump_python(parameters, mode="json", exclude={"inner"})
