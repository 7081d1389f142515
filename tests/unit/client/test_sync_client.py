"""The synchronous client has the public members of the asynchronous one."""

import inspect
from annotationlib import Format

import pytest

from depute import Handle, Network, SyncNetwork
from depute.client.sync import SyncHandle


def get_defaults(method):
    parameters = inspect.signature(method, annotation_format=Format.STRING).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}


@pytest.mark.parametrize(("async_class", "sync_class"), [(Network, SyncNetwork), (Handle, SyncHandle)])
def test_every_member_has_a_blocking_counterpart(async_class, sync_class):
    names = {name for name in dir(async_class) if not name.startswith("_")} - {"get_directory"}
    assert names == {name for name in dir(sync_class) if not name.startswith("_")}
    for name in names:
        if inspect.isfunction(method := getattr(async_class, name)):
            assert get_defaults(method).items() <= get_defaults(getattr(sync_class, name)).items(), name
