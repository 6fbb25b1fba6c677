import asyncio
import json
import queue
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.resources import files
from pathlib import Path

import pytest

from support.commands import api, ask, wait_for
from support.pools import flow_runs_on, new_name, new_pool, set_state, start_deployment, state_names
from support.tables import small_config_file
from txnflow.config import load_config
from txnflow.ops.deployed_configs import load_flow_config
from txnflow.store.home import Home

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "run-on-workers.md"
CHURN = "targets.churn={aggregate: count, horizon: 14d, at_most: 0}"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return small_config_file(tmp_path_factory.mktemp("deployed"))


@pytest.fixture
def name():
    return new_name()


@pytest.fixture
def deploy(config, name, tmp_path, capfd):
    return lambda *options: ask(capfd, "deploy", config, "--home", tmp_path / "home", f"--set=name={name}", *options)


def deployments_of(url, name):
    return api(url, "deployments/filter", {"deployments": {"tags": {"all_": [f"txnflow:{name}"]}}})


def automations_of(url, name):
    return {found["name"]: found for found in api(url, "automations/filter", {}) if f"txnflow:{name}" in found["tags"]}


def test_deploying_again_updates_and_removes_what_is_stale(own_server, deploy, config, name, tmp_path):
    cpu, gpu = new_pool(own_server), new_pool(own_server)
    settings = [CHURN, f"runtime.work_pools={{pretrain: {gpu}}}"]
    code, first = deploy("--pool", cpu, "--cron", "0 2 * * *", *(f"--set={setting}" for setting in settings))

    assert code == 0, first
    assert first["deployments"] == {
        "retrain": f"txnflow-retrain/{name}",
        "score": f"txnflow-score/{name}",
        "monitor": f"txnflow-monitor/{name}",
        "score.churn": f"txnflow-score/{name}.churn",
        "monitor.churn": f"txnflow-monitor/{name}.churn",
        f"stage.{gpu}": f"txnflow-stage/{name}.{gpu}",
    }
    retrain = api(own_server, f"deployments/name/txnflow-retrain/{name}")
    assert (retrain["work_pool_name"], retrain["schedules"][0]["schedule"]["cron"]) == (cpu, "0 2 * * *")
    on_worker = load_flow_config(Home.find(retrain["parameters"]["home"]), retrain["parameters"]["config"], [])
    assert on_worker == load_config(config, [f"name={name}", *settings])
    before = automations_of(own_server, name)

    code, second = deploy("--pool", gpu, "--set=runtime.recoveries=3")

    assert code == 0, second
    assert set(second["removed"]) == set(first["deployments"].values()) - set(second["deployments"].values())
    assert [(found["work_pool_name"], found["schedules"]) for found in deployments_of(own_server, name)] == [
        (gpu, [])
    ] * 3
    after = automations_of(own_server, name)
    assert sorted(after) == sorted(second["automations"])
    # An update makes the server forget the flow runs that an automation is watching.
    assert [key for key in after if after[key] != before[key]] == [f"txnflow:{name}: give up"]


def test_no_secret_is_stored(own_server, deploy, name, tmp_path, monkeypatch):
    uri = "https://ada:hunter2@mlflow.example.com"
    _, answer = deploy("--pool", new_pool(own_server), f"--set=tracking.uri={uri}")

    assert "MLFLOW_TRACKING_URI" in answer["warnings"][0]
    assert "hunter2" not in json.dumps([answer, deployments_of(own_server, name)]) + Path(answer["config"]).read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--pool", "absent"], "prefect work-pool create absent"),
        (
            ["--set=runtime.work_pools={finetune: absent}"],
            'runtime.work_pools: the Prefect server has no work pool "absent"',
        ),
        (["--image", "txnflow:cpu"], "runs no image"),
        (["--score-cron", "daily"], '--score-cron "daily"'),
        (["--set=split={validation_start: 2025-02-01, test_start: 2025-03-01}"], "Remove the dates"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_registered(own_server, deploy, name, tmp_path, options, message):
    code, answer = deploy("--pool", new_pool(own_server), *options)

    assert code == 2 and message in answer["error"]["message"]
    assert deployments_of(own_server, name) == [] and not (tmp_path / "home").exists()


def test_deploy_needs_a_server(deploy):
    code, answer = deploy("--pool", "cpu")
    assert code == 2 and "PREFECT_API_URL" in answer["error"]["message"]


def test_a_flow_run_that_never_starts_is_retried_a_bounded_number_of_times(own_server, deploy):
    _, answer = deploy("--pool", new_pool(own_server), "--set=runtime.recoveries=2")
    flow_run = start_deployment(own_server, answer["deployments"]["retrain"])

    for retries in (1, 2, 3):  # as a worker does whose image is broken
        set_state(own_server, flow_run, "PENDING")
        set_state(own_server, flow_run, "CRASHED")
        wait_for(lambda count=retries: state_names(own_server, flow_run).count("AwaitingRetry") == count, "a retry", 30)

    wait_for(lambda: "GaveUp" in state_names(own_server, flow_run), "the end", 30)
    assert state_names(own_server, flow_run) == ["Crashed", "AwaitingRetry"] * 3 + ["GaveUp"]


def job_of(configuration_type, flow_run_id):
    """What a worker of that type would start."""
    from prefect import get_client

    async def resolve():
        async with get_client() as client:
            flow_run = await client.read_flow_run(flow_run_id)
            pool = await client.read_work_pool(flow_run.work_pool_name)
            return await configuration_type.resolve_for_flow_run(
                flow_run, client=client, work_pool=pool, worker_name="w"
            )

    return asyncio.run(resolve())


@pytest.mark.slow
def test_a_docker_pool_gets_the_image_and_must_mount_what_is_local(own_server, deploy, config, tmp_path):
    from docker.types import HostConfig
    from prefect_docker.worker import DockerWorker, DockerWorkerJobConfiguration

    def deploy_with(*mounted):
        template = DockerWorker.get_default_base_job_template()
        variables = template["variables"]["properties"]
        variables["volumes"]["default"] = [f"{folder}:{folder}" for folder in mounted]
        variables["container_create_kwargs"]["default"] = gpu_options
        return deploy("--pool", new_pool(own_server, "docker", template), "--image", "txnflow:cuda")[1]

    gpu_options = json.loads(re.search(r"```json\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1])
    assert "The home is" in deploy_with(config.parent)["error"]["message"]
    assert "payments.parquet, on this machine" in deploy_with(tmp_path)["error"]["message"]
    answer = deploy_with(tmp_path, config.parent)

    job = job_of(DockerWorkerJobConfiguration, start_deployment(own_server, answer["deployments"]["retrain"]))
    assert (job.image, job.command) == ("txnflow:cuda", "prefect flow-run execute")
    assert HostConfig("1.44", **job.container_create_kwargs)["DeviceRequests"][0]["Capabilities"] == [["gpu"]]


@pytest.mark.slow
def test_the_kubernetes_template_gives_a_job_that_is_rescheduled_on_eviction(own_server, deploy, config, tmp_path):
    from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

    template = json.loads((files("txnflow.deployments") / "kubernetes-job.json").read_text())
    template["variables"]["properties"]["gpus"]["default"] = 1
    assert deploy("--pool", new_pool(own_server, "kubernetes", template))[0] == 2
    [container] = template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]["containers"]
    container["volumeMounts"] += [{"name": path.name, "mountPath": str(path)} for path in (tmp_path, config.parent)]
    _, answer = deploy("--pool", new_pool(own_server, "kubernetes", template), "--image", "txnflow:cuda")

    flow_run = start_deployment(own_server, answer["deployments"]["retrain"])
    manifest = job_of(KubernetesWorkerJobConfiguration, flow_run).job_manifest
    [container] = manifest["spec"]["template"]["spec"]["containers"]
    environment = {variable["name"]: variable["value"] for variable in container["env"]}
    assert (container["image"], container["args"]) == ("txnflow:cuda", ["prefect", "flow-run", "execute"])
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert environment["PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"] == "reschedule"
    assert environment["PREFECT__FLOW_RUN_ID"] == manifest["metadata"]["labels"]["prefect.io/flow-run-id"] == flow_run
    assert "{{" not in json.dumps(manifest)


@pytest.mark.slow
def test_the_guides_automations_report_failures_and_retrain(own_server, deploy, name):
    from prefect import get_client
    from prefect.blocks.notifications import CustomWebhookNotificationBlock
    from prefect.events import emit_event
    from prefect.flow_engine import run_flow

    from txnflow.flows.retraining import retrain

    messages = queue.Queue()

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.put(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(204)
            self.end_headers()

    pool = new_pool(own_server)
    _, answer = deploy("--pool", pool, "--set=runtime.recoveries=0")
    with HTTPServer(("127.0.0.1", 0), Chat) as chat:
        threading.Thread(target=chat.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{chat.server_port}"
        CustomWebhookNotificationBlock(name="chat", url=url, json_data={"text": "{{body}}"}).save("alerts")
        script = re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
        exec(script.replace("slack-webhook", "custom-webhook").replace("cards", name), {})

        emit_event("txnflow.monitor.unhealthy", {"prefect.resource.id": f"txnflow.model.{name}"})
        [tick] = wait_for(lambda: flow_runs_on(own_server, pool), "a retraining", 30)
        set_state(own_server, tick["id"], "CRASHED")
        assert "more than 0 times" in messages.get(timeout=30)

        Path(answer["config"]).unlink()
        with get_client(sync_client=True) as client:
            flow_run = client.read_flow_run(start_deployment(own_server, answer["deployments"]["retrain"]))
        assert run_flow(retrain, flow_run=flow_run, return_type="state").is_failed()
        assert "Run txnflow deploy again" in messages.get(timeout=30)
        chat.shutdown()
