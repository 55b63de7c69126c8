import pytest

import counterpoise as cp


@pytest.fixture(scope="session")
def client():
    from distributed import Client

    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:
        yield client


@pytest.fixture(params=["memory", "streamed", "dask"])
def executor(request):
    """Each way of running the map, with several partitions."""
    if request.param == "dask":
        return request.getfixturevalue("client")
    return cp.Local(stream=request.param == "streamed", partition_rows=700)


@pytest.fixture(scope="session")
def visits():
    return cp.simulate(1500, times=4, seed=3)
