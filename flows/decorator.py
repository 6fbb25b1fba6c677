"""The decorator of txnflow's flows. Such a flow finds its Prefect server, and a stop shows as Cancelled."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext, TaskRunContext
from prefect.events import emit_event
from prefect.exceptions import CancelledRun
from prefect.settings import get_current_settings, temporary_settings
from prefect.states import Cancelled

from txnflow.errors import ConfigError, Stopped
from txnflow.flows.connection import connect
from txnflow.flows.lifecycle import current_flow_run, watching
from txnflow.flows.recovery import run_on_worker
from txnflow.masking import without_secrets
from txnflow.store.home import Home
from txnflow.store.runs import Run
from txnflow.tasks.server_calls import start_flow

P = ParamSpec("P")
T = TypeVar("T")
# With Prefect's defaults, a request to a dead server takes over a minute to fail, and one to a hung server seven.
_CLIENT_DEFAULTS: dict[Any, Any] = {"client.max_retries": 2, "api.request_timeout": 20}
_MAX_MESSAGE_LENGTH = 4000


class HomeFlow(Flow[P, T]):
    """If no server is configured, it uses the embedded one of its `home` instead of a temporary one."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(super().__call__, *args, **kwargs)
        if FlowRunContext.get() or TaskRunContext.get():  # a subflow reports where its parent does
            return start_flow(call)
        with (
            connect(_home_argument(self.fn, args, kwargs), configured=bool(get_current_settings().api.url)),
            temporary_settings(set_defaults=_CLIENT_DEFAULTS),
        ):
            return start_flow(call)

    def with_options(self, **options: Any) -> Flow[P, T]:
        flow = super().with_options(**options)
        flow.__class__ = HomeFlow  # Prefect always makes a plain Flow
        return flow


def home_flow(name: str) -> Callable[[Callable[P, T]], Flow[P, T]]:
    """A flow that was asked to stop ends Cancelled, not Failed. Its caller gets Prefect's CancelledRun."""

    def define(function: Callable[P, T]) -> Flow[P, T]:
        @functools.wraps(function)
        def watched(*args: P.args, **kwargs: P.kwargs) -> Any:
            with watching() as status:
                try:
                    if not current_flow_run().deployment_id:
                        return function(*args, **kwargs)
                    _require_home(_home_argument(function, args, kwargs))
                    return run_on_worker(functools.partial(function, *args, **kwargs), status)
                except (Stopped, CancelledRun) as stop:
                    return Cancelled(message=" ".join([str(stop), *getattr(stop, "__notes__", [])]))
                except Exception as error:
                    _announce_failure(status.run, error)
                    raise

        return HomeFlow(watched, name=name, persist_result=False)

    return define


def _home_argument(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Home:
    arguments = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
    return Home.find(arguments.get("home"))


def _require_home(home: Home) -> None:
    """On an empty disk, every tick would train afresh and promote its model without a comparison."""
    if home.uri is None and not home.path.is_dir():
        raise ConfigError(
            f"The home {home} is not on this worker, and a deployed flow does not start a new one. Give a home in a "
            "bucket, such as s3://bucket/prefix, or mount the folder. If it is new, create it on a disk that lasts."
        )


def _announce_failure(run: Run | None, error: Exception) -> None:
    if run and run.config.tune.trial:  # some trials are bound to fail, and a search that fails announces that itself
        return
    flow_run = current_flow_run()
    resource_id = f"txnflow.run.{run.id}" if run else f"prefect.flow-run.{flow_run.id}"
    emit_event(
        "txnflow.run.failed",
        resource={
            "prefect.resource.id": resource_id,
            "prefect.resource.name": run.config.name if run else flow_run.name,
        },
        payload={
            "run": run.id if run else None,
            "flow_run": str(flow_run.id),
            "kind": getattr(error, "kind", "unexpected"),
            "message": without_secrets(str(error))[:_MAX_MESSAGE_LENGTH],
        },
    )
