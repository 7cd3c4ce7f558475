"""The route that lists classifiers and front ends."""

from fastapi import APIRouter

from earmark.api.authorization import depend_on_scope
from earmark.engines.methods import get_type_adapter
from earmark.schemas.methods import ClassifierInfo, Methods
from earmark_core.classifier_registry import CLASSIFIERS
from earmark_core.features.registry import FRONT_ENDS

router = APIRouter(tags=["groups"])


@router.get("/methods", dependencies=[depend_on_scope("identify", "enrol")])
def list_methods() -> Methods:
    """List the classifiers and front ends from the papers, with their parameters."""
    return Methods(
        classifiers={
            name: ClassifierInfo(
                parameters=get_type_adapter(classifier_class).json_schema()["properties"],
                paper=dict(classifier_class.paper),
                max_speakers=classifier_class.max_speakers,
                needs_passphrase=classifier_class.needs_passphrase,
            )
            for name, classifier_class in CLASSIFIERS.items()
        },
        features={
            name: get_type_adapter(front_end_class).json_schema()["properties"]
            for name, front_end_class in FRONT_ENDS.items()
        },
    )
