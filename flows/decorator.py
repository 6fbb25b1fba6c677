"""The decorator of txnflow's flows. Such a flow finds its Prefect server, and a stop shows as Cancelled."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import CancelledRun
from prefect.settings import get_current_settings, temporary_settings
from prefect.states import Cancelled

from txnflow.errors import Stopped
from txnflow.flows.connection import connect
from txnflow.store.home import Home

P = ParamSpec("P")
T = TypeVar("T")
# With Prefect's defaults, a request to a dead server takes over a minute to fail, and one to a hung server seven.
_CLIENT_DEFAULTS: dict[Any, Any] = {"client.max_retries": 2, "api.request_timeout": 20}


class HomeFlow(Flow[P, T]):
    """If no server is configured, it uses the embedded one of its `home` instead of a temporary one."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if FlowRunContext.get() or TaskRunContext.get():  # a subflow reports where its parent does
            return super().__call__(*args, **kwargs)
        arguments = dict(zip(inspect.signature(self.fn).parameters, args, strict=False)) | kwargs
        with (
            connect(Home.find(arguments.get("home")), configured=bool(get_current_settings().api.url)),
            temporary_settings(set_defaults=_CLIENT_DEFAULTS),
        ):
            return super().__call__(*args, **kwargs)

    def with_options(self, **options: Any) -> Flow[P, T]:
        flow = super().with_options(**options)
        flow.__class__ = HomeFlow  # Prefect always makes a plain Flow
        return flow


def home_flow(name: str) -> Callable[[Callable[P, T]], Flow[P, T]]:
    """A flow that was asked to stop ends Cancelled, not Failed. Its caller gets Prefect's CancelledRun."""

    def define(function: Callable[P, T]) -> Flow[P, T]:
        @functools.wraps(function)
        def cancellable(*args: P.args, **kwargs: P.kwargs) -> Any:
            try:
                return function(*args, **kwargs)
            except (Stopped, CancelledRun) as stop:
                return Cancelled(message=" ".join([str(stop), *getattr(stop, "__notes__", [])]))

        return HomeFlow(cancellable, name=name, persist_result=False)

    return define
