import asyncio
import inspect
from collections.abc import AsyncIterator
from contextlib import ExitStack

import pytest

from earmark_client import AsyncClient, Client


class BlockingAdapter:
    """Gives an AsyncClient the interface of Client, so that one test covers both."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        def call_method(*args, **kwargs):
            result = getattr(self._client, name)(*args, **kwargs)
            if isinstance(result, AsyncIterator):
                return self._iterate_items(result)
            assert inspect.iscoroutine(result)
            return self._runner.run(result)

        return call_method

    def _iterate_items(self, iterator):
        while (item := self._runner.run(anext(iterator, None))) is not None:
            yield item


@pytest.fixture(params=["sync", "async"])
def create_client(request):
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())

        def create_client(*args, **kwargs):
            if request.param == "sync":
                client = Client(*args, **kwargs)
            else:
                client = BlockingAdapter(AsyncClient(*args, **kwargs), runner)
            stack.callback(client.close)
            return client

        yield create_client


@pytest.fixture
def client(create_client, service):
    return create_client(service.url, service.key)
