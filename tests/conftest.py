import gc
import os
import shutil
import signal

import pytest

pytest_plugins = ["tests.fixtures"]

# No test may reach a real account, the instance metadata address or a model hub.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_DEFAULT_REGION="us-east-1",
    HF_HUB_OFFLINE="1",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models, in many processes
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of those processes would compile our source again
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported
# A shell's background job ignores Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def quick_starts():
    from tests.forking import launch_quickly

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("benchmarks.support.fleet.launch", launch_quickly)
        yield


@pytest.fixture(autouse=True, scope="module")
def own_data_dir(tmp_path_factory):
    """`zimage up` keeps its database there. No test may write to the real one, or find another's jobs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """A full garbage collection of all that earlier tests have imported would stall a test for a second."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with a long test go first, so that no core idles while they end."""
    long = {item.path for item in items if item.get_closest_marker("timeout")}
    items.sort(key=lambda item: item.path not in long)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has every tool but a GPU, so any other skip there hides a test."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
