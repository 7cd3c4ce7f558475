import uuid

import pytest
from sqlalchemy import update

from earmark.access.principals import Principal
from earmark.access.throttle import MAX_AGENT_FAILURES, record_agent_test
from earmark.base.clock import get_utc_now
from earmark.base.errors import TooManyRequestsError
from earmark.db.tables.access import RateLimitWindow


def test_failures_to_find_an_agent_are_limited_per_key_and_expire(context):
    principal, agent_id = Principal(uuid.uuid4()), uuid.uuid4()
    for _ in range(MAX_AGENT_FAILURES):
        record_agent_test(context, principal, agent_id, failed=False)
        record_agent_test(context, principal, agent_id, failed=True)
    with pytest.raises(TooManyRequestsError):
        record_agent_test(context, principal, agent_id, failed=False)
    record_agent_test(context, Principal(uuid.uuid4()), agent_id, failed=True)
    with context.database.write() as session:
        session.execute(update(RateLimitWindow).values(ends_at=get_utc_now()))
    record_agent_test(context, principal, agent_id, failed=True)
