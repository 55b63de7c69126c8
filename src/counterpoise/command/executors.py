"""Choose who does the work, from the command's options."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from counterpoise.data.scratch import private_folder
from counterpoise.data.stores import Local
from counterpoise.entry import check_number
from counterpoise.errors import OptionError


@contextmanager
def executor_for(scheduler: str | None, workers: int | None, temp_dir: Path | None) -> Iterator[Any]:
    """This machine's threads, a running cluster, or a new one that listens on loopback only."""
    if scheduler is None and workers is None:
        yield Local(temp_dir=temp_dir)
        return
    if scheduler is not None and (workers is not None or temp_dir is not None):
        raise OptionError(
            "--scheduler uses a cluster that is running already. Leave out --workers and --temp-dir."
        )
    try:
        import dask
        from distributed import Client
    except ImportError:
        raise OptionError("A cluster needs Dask. Install counterpoise[dask].") from None
    with ExitStack() as stack:
        if scheduler is not None:
            try:
                client = Client(scheduler, timeout=15)
            except (OSError, ValueError):
                raise OptionError(f"No Dask scheduler answers at {scheduler}. Check the address.") from None
        else:
            check_number("--workers", workers, 1, 1024, whole=True)
            # Workers spill partitions to disk, so their folder is as private as our own.
            stack.enter_context(
                dask.config.set(temporary_directory=stack.enter_context(private_folder(temp_dir)))
            )
            local = {
                "host": "127.0.0.1",
                "dashboard_address": None,
                "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
            }
            client = Client(n_workers=workers, threads_per_worker=1, silence_logs=logging.CRITICAL, **local)
        yield stack.enter_context(client)
