import hashlib

import pytest
from cryptography.exceptions import InvalidTag
from safetensors.numpy import load_file, save_file
from sqlalchemy import update

from earmark.db.metadata import set_metadata
from earmark.db.tables.networks import NetworkChunk
from earmark.engines.builtin import BUNDLED_WEIGHTS_PATH
from earmark.groups.service import read_group
from earmark.worker.tasks import JOB_QUEUES
from tests.harness.deployment import Deployment, open_app_state


@pytest.fixture
def replica(postgres, tmp_path):
    """An API process with no worker, so that the test controls when training runs."""
    deployment = Deployment(tmp_path, postgres, {"MODELS_DIR": str(tmp_path / "old")})
    deployment.is_postgres = False
    with deployment:
        yield deployment


def test_hosts_fetch_each_others_models_and_use_the_old_one_until_the_rebuild(
    replica, tmp_path, new_group, voices, monkeypatch
):
    monkeypatch.setattr("earmark.engines.model_store.CHUNK_BYTES", 500_000)

    def open_worker_state(**settings):
        settings = {f"EARMARK_{name}": str(value) for name, value in settings.items()}
        replica.environment |= settings
        return open_app_state(replica)

    def run_training_job(state):
        JOB_QUEUES[0].run_job(state, read_group(state, group.name).id)
        return group.get()["training_error"]

    save_file(
        {name: array * 1.01 for name, array in load_file(BUNDLED_WEIGHTS_PATH).items()}, tmp_path / "new.safetensors"
    )
    with replica.create_http_client() as http:
        group, probe_path = new_group(http), voices["alto"][3]
        group.enroll_speaker("alto", voices["alto"][0])
        assert run_training_job(old_worker := open_worker_state()) is None
        old_digest = group.identify_speaker(probe_path)["model"]

        new_worker = open_worker_state(MODELS_DIR=tmp_path / "new", BUILTIN_WEIGHTS=tmp_path / "new.safetensors")
        assert http.get("/readyz").status_code == 200
        assert group.identify_speaker(probe_path)["model"] == old_digest
        assert new_worker.extractors.has_model("builtin", hashlib.sha256(BUNDLED_WEIGHTS_PATH.read_bytes()).hexdigest())

        assert run_training_job(old_worker) is None
        result = group.identify_speaker(probe_path)
        assert result["model"] != old_digest
        assert result["candidates"][0]["speaker"] == "alto"


def test_a_model_that_is_not_stored_is_reported_and_a_substituted_one_rejected(replica, new_group, voices, problem):
    state = open_app_state(replica)
    with replica.create_http_client() as http:
        group = new_group(http)
        group.enroll_speaker("alto", voices["alto"][0])
        with state.database.write() as session:
            set_metadata(session, "builtin", "absent")
        assert problem(http.get("/readyz")) == (503, "model_missing")
        JOB_QUEUES[0].run_job(state, read_group(state, group.name).id)
        assert "lacks" in group.get()["training_error"]
    with state.database.write() as session:
        session.execute(update(NetworkChunk).values(network="builtin:substitute"))
    with pytest.raises(InvalidTag):
        state.extractors.has_model("builtin", "substitute")
