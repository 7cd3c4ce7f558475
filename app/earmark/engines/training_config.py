"""The training configuration: every input to a group's models except its recordings."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from pydantic import BaseModel

from earmark.base.errors import ApiError, ErrorCode
from earmark.engines.methods import (
    ALL_CLASSIFIERS,
    NETWORK_NAMES,
    PHRASE,
    MethodSpec,
    build_method_spec,
    canonicalize_method_name,
)
from earmark.schemas.groups import GroupSettings

type Digests = Mapping[str, str]  # the deployment's current model digest, by network name
NETWORK_FUSION_WEIGHTS = {"neural": 0.7, "builtin": 0.25}  # the network's weight in a text-dependent group
BUILTIN_FUSION_WEIGHTS = {"builtin": 0.5, "advqsi:mfcc": 0.5}
# Raise it when the same recordings and parameters give other features or models: every group is then refitted.
TRAINING_VERSION = 3


class TrainingConfig(BaseModel):
    training_version: int = 1  # absent from the configurations that version 1 stored
    passphrase: bool
    engine: str  # the name reported in results
    weights: dict[str, float]  # the fusion weight of each of the engine's methods
    methods: dict[str, MethodSpec]

    @property
    def network(self) -> str:
        """The most accurate network in `methods`. Every group has one, for secondary verification and shortlisting."""
        return next(name for name in NETWORK_NAMES if name in self.methods)

    def get_fusion_weights(self, methods: Collection[str]) -> Mapping[str, float]:
        """Return the weight of each method. ADVQSI, if in `methods`, is fused in to correct the built-in network."""
        if self.weights.keys() == {"builtin"} and all(name in methods for name in BUILTIN_FUSION_WEIGHTS):
            return BUILTIN_FUSION_WEIGHTS
        return self.weights

    def drop_secondary_methods(self) -> TrainingConfig:
        """Return a copy with only the methods that a large group's default decision uses."""
        primary_names = {*self.weights, self.network, PHRASE}
        methods = {name: spec for name, spec in self.methods.items() if name in primary_names}
        return self.model_copy(update={"methods": methods})

    def get_required_networks(self) -> set[tuple[str, str]]:
        """Return the (name, digest) of each network in `methods`."""
        return {
            (spec.front_end, spec.features["digest"])
            for spec in self.methods.values()
            if spec.front_end in NETWORK_NAMES
        }

    def get_speaker_limit(self) -> tuple[int, str] | None:
        """Return the lowest speaker limit among `methods` and the name of its method, or None if unlimited."""
        limits = [(ALL_CLASSIFIERS[spec.classifier].max_speakers, name) for name, spec in self.methods.items()]
        return min(((limit, name) for limit, name in limits if limit), default=None)

    def check_speaker_limit(self, n_speakers: int) -> None:
        if (limit := self.get_speaker_limit()) and n_speakers > limit[0]:
            detail = (
                f"{limit[1]} trains all speakers jointly and supports at most {limit[0]}. Choose another classifier."
            )
            raise ApiError(ErrorCode.TOO_MANY_SPEAKERS, detail)


def build_training_config(settings: GroupSettings, digests: Digests) -> TrainingConfig:
    """Resolve `settings` against the available networks. Raises `ApiError` for invalid settings."""
    passphrase = settings.mode == "passphrase"
    engine = settings.engine
    if engine == "auto":
        engine = "neural" if "neural" in digests else "builtin"
    weights = {canonicalize_method_name(engine): 1.0}
    if passphrase and engine in NETWORK_NAMES:
        weights = {engine: NETWORK_FUSION_WEIGHTS[engine], "passphrase:mfcc": 1 - NETWORK_FUSION_WEIGHTS[engine]}
    names = [*weights, *map(canonicalize_method_name, settings.classifiers)]
    if not set(NETWORK_NAMES) & set(names):
        names.append("builtin")
    methods = {name: build_method_spec(name, settings.parameters, passphrase=passphrase) for name in names}
    if passphrase:
        methods[PHRASE] = build_method_spec(f"{PHRASE}:mfcc", settings.parameters, passphrase=True)
    for name in settings.parameters:  # validates the parameters of unused classifiers too
        canonical_name = f"{PHRASE}:mfcc" if name == PHRASE else canonicalize_method_name(name)
        build_method_spec(canonical_name, settings.parameters, passphrase=True)
    for network in set(NETWORK_NAMES) & set(methods):
        if network not in digests:
            raise ApiError(
                ErrorCode.ENGINE_UNAVAILABLE,
                f"No {network} model is loaded. Run `earmark models pull` or set EARMARK_EMBEDDING_MODEL, and restart.",
            )
        methods[network] = replace(methods[network], features={"digest": digests[network]})
    return TrainingConfig(
        training_version=TRAINING_VERSION, passphrase=passphrase, engine=engine, weights=weights, methods=methods
    )
