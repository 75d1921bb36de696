import pytest

from objdet import ObjdetError
from objdet.scoring.ray_session import ray_session

ray = pytest.importorskip("ray")


@pytest.mark.parametrize(
    "name",
    ["ray._private.node.Node.start_api_server", "ray._private.ray_constants.ENABLE_RAY_CLUSTER"],
)
def test_a_ray_that_cannot_be_kept_quiet_is_not_started(monkeypatch, name):
    monkeypatch.delattr(name)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    with pytest.raises(ObjdetError, match=r"Ray 2\.61 works"), ray_session():
        pass
