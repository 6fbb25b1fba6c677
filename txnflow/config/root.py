"""The whole config, and its sections that are part of no stage's key: how runs happen, studies and promotion."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, ValidationInfo, field_serializer, field_validator, model_validator

from txnflow.config.added_fields import Added
from txnflow.config.data import Column, DataConfig, FeaturesConfig, SplitConfig
from txnflow.config.stages import EvaluateConfig, FinetuneConfig, ModelConfig, OneOrMore, PretrainConfig
from txnflow.config.targets import Targets, target_columns
from txnflow.config.tuning import MAY_VARY, TuneConfig, flattened
from txnflow.config.values import Duration, Section, format_duration, parse_bytes, parse_duration, same_column

Control = Literal["scratch", "frozen"]


STAGES = ("ingest", "prepare", "label", "pretrain", "finetune", "baseline", "evaluate", "decide", "report")


class RuntimeConfig(Section):
    """Processes, memory and checkpoints."""

    alternatives = (("checkpoint_every", "checkpoints_per_epoch"), ("micro_batch", "accumulation"))

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one."""
    workers: int = Field(1, ge=1, le=1024)
    """Training processes on this machine, one per GPU."""
    threads: int | None = Field(None, ge=1, le=4096)
    """CPU threads, shared among the workers. By default one per core."""
    engine: Annotated[Literal["local", "ray"], Added(was="local")] = "local"
    """Where partitions are encoded and scored. `ray` takes the cluster of `RAY_ADDRESS`, or else starts one."""
    partitions: Annotated[Annotated[int, Field(ge=1, le=4096)] | None, Added(was=None)] = None
    """By default each has 50,000 to 500,000 events. No result depends on it."""
    memory_limit: str = "4GB"
    """The working memory for reading and sorting the table; the rest spills to disk."""
    micro_batch: Literal["auto"] | Annotated[int, Field(ge=1)] | None = "auto"
    """Windows per forward pass. `auto` finds the most that fit."""
    accumulation: int | None = Field(None, ge=1)
    """Forward passes per step and worker, instead of `micro_batch`."""
    deterministic: Literal["strict", "warn", "off"] = "strict"
    """Whether a kernel that is not deterministic is an error, a warning or allowed."""
    compile: Literal["auto", "on", "off"] = "auto"
    """`auto` compiles a stage that is long enough to repay it. A GPU replays CUDA graphs unless it is `off`."""
    checkpoint_every: int | timedelta | None = 200
    """Steps, or a duration such as `5min`."""
    checkpoints_per_epoch: int | None = Field(None, ge=1)
    """Instead of `checkpoint_every`."""
    keep_checkpoints: int = Field(3, ge=2)
    """How many of the newest checkpoints to keep, beside those tagged best and final."""
    log_every: int = Field(10, ge=1)
    """Steps between writing out the training metrics."""
    diagnostics_every: int = Field(250, ge=0)
    """Steps between per-module diagnostics; 0 turns them off."""
    retries: int = Field(2, ge=0)
    """Further attempts at a stage after a killed process, or after an I/O fault and a pause of 15, 75 or 300 s."""
    parallel: Annotated[Literal["auto"] | Annotated[int, Field(ge=1, le=256)], Added(was="auto")] = "auto"
    """How many stages may run at once on this machine. `auto` goes by its cores and memory. No result depends on it."""
    work_pools: Annotated[dict[str, Annotated[str, Field(min_length=1)]], Added(was={})] = {}
    """Prefect work pools by stage, such as `{pretrain: gpu, finetune.churn: gpu}`. `baseline` goes with `evaluate`
    unless it is named. Others run with the flow."""
    lease: Annotated[Duration, Field(ge=timedelta(seconds=2)), Added(was=timedelta(seconds=60))] = timedelta(seconds=60)
    """A worker that is silent for this long has lost its stage or run to the next one."""
    recoveries: Annotated[int, Field(ge=0), Added(was=25)] = 25
    """How often a deployed run, or a stage on a work pool, goes on after it has lost its worker."""

    @field_validator("checkpoint_every", mode="before")
    @classmethod
    def _steps_or_duration(cls, value: Any) -> int | timedelta | None:
        if value is None:
            return None
        interval = int(value) if str(value).strip().lstrip("-").isdigit() else parse_duration(value, m_is_minutes=True)
        if (interval if isinstance(interval, int) else interval.total_seconds()) <= 0:
            raise ValueError("it must be above zero")
        return interval

    @field_serializer("checkpoint_every")
    def _write_interval(self, value: int | timedelta | None) -> int | str | None:
        return format_duration(value) if isinstance(value, timedelta) else value

    @field_validator("memory_limit")
    @classmethod
    def _enough_memory(cls, value: str) -> str:
        if parse_bytes(value) < 200_000_000:
            raise ValueError("it must be at least 200MB")
        return value

    @field_validator("work_pools")
    @classmethod
    def _known_stages(cls, pools: dict[str, str]) -> dict[str, str]:
        for name in pools:
            if name.partition(".")[0] not in STAGES:
                raise ValueError(f'"{name}" is no stage. The stages are {", ".join(STAGES)}')
        return pools

    def work_pool_of(self, node: str) -> str | None:
        stage, dot, target = node.partition(".")
        pool = self.work_pools.get(node) or self.work_pools.get(stage)
        if pool is None and stage in ("baseline", "select"):
            return self.work_pool_of(f"evaluate{dot}{target}")
        return pool

    @property
    def memory_bytes(self) -> int:
        return parse_bytes(self.memory_limit)


class TrackingConfig(Section):
    """Where metrics are sent, beside TensorBoard."""

    uri: str | None = Field(None, repr=False)
    """An MLflow tracking URI. By default `MLFLOW_TRACKING_URI`, else sqlite in the home."""
    experiment: str | None = None
    """The MLflow experiment. By default `name`."""
    run_name: str | None = None
    """By default the run's id."""
    wandb_project: str = "txnflow"
    """The Weights & Biases project, used when `wandb` is installed and `WANDB_API_KEY` is set."""
    # A run that was stored without this setting does not send them either.
    send_events: Annotated[bool, Added(was=False)] = False
    """Whether MLflow gets single events' ids and values: the report's examples, `samples.csv`, and the warnings and
    errors that may quote a row."""


class PromotionConfig(Section):
    """Retraining compares each new model, the challenger, with the one that has the alias `champion`."""

    enabled: bool = False
    """Whether a better challenger gets the alias. When off, the comparison is only reported."""
    margin: float = Field(0.0, gt=-1, lt=1)
    """By how much it must be better: in the task's metric, where an error such as `rmse` counts as a share of the
    champion's. Below zero, a newer model may be that much worse."""
    confidence: float = Field(0.95, ge=0.5, lt=1)
    """The share of the bootstrap's resamples in which it must be better by the margin."""
    min_frauds: int = Field(10, ge=2)
    """With fewer frauds to compare on, the champion stays. A target needs as many examples, or positives."""


class StudyConfig(Section):
    """The runs of `txnflow study`: folds times seeds times label shares, each also with every control."""

    folds: int = Field(1, ge=1, le=100)
    """Test periods. The last is `split` as given; each one before it is moved back by `fold_step`."""
    fold_step: Annotated[Duration, Field(gt=timedelta(0))] | None = None
    """By default the length of the test period."""
    seeds: int = Field(3, ge=1, le=100)
    """How many seeds, counting from `seed`."""
    label_shares: Annotated[list[Annotated[float, Field(gt=0, le=1)]], OneOrMore] = Field([0.1, 1.0], min_length=1)
    """The label budgets: values of `split.label_share`."""
    controls: Annotated[list[Control], OneOrMore] = ["scratch", "frozen"]
    """Networks to compare with: `scratch` has no pretraining, and `frozen` fine-tunes only the head."""
    grid: dict[str, list[Any]] = {}
    """Settings and their candidates, such as `finetune.lr: [0.001, 0.003]`. Chosen on validation."""
    choose_by: Literal["shipped", "finetuned", "gbdt", "fused"] = "shipped"
    """The candidate model whose figure on validation chooses from the grid: that of fraud, else of the first target."""

    @field_validator("grid", mode="before")
    @classmethod
    def _dotted(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {} if given is None else given
        grid = flattened(given)
        for key, values in grid.items():
            if not key.startswith(MAY_VARY):
                allowed = ", ".join(name.rstrip(".") for name in MAY_VARY)
                raise ValueError(f"{key} cannot be chosen on validation; a grid may vary {allowed}")
            if not isinstance(values, list) or not values:
                raise ValueError(f"{key} needs a list of candidates, such as [0.001, 0.003]")
        return grid


class Config(Section):
    """Everything that a run needs to know."""

    name: str = Field("txnflow", min_length=1, max_length=100)
    """Names the model in reports, in MLflow and in `NAME@ALIAS`."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds every random choice."""
    data: DataConfig
    targets: Annotated[Targets, Added(was={})] = {}
    """What to predict about entities or events, by name."""
    split: SplitConfig = SplitConfig()
    features: FeaturesConfig = FeaturesConfig()
    model: ModelConfig = Field(ModelConfig.model_validate({}), validate_default=True)
    pretrain: PretrainConfig = PretrainConfig.model_validate({})
    finetune: FinetuneConfig = FinetuneConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    promotion: PromotionConfig = PromotionConfig()
    study: StudyConfig = StudyConfig()
    tune: TuneConfig = TuneConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    tracking: TrackingConfig = TrackingConfig()

    @field_validator("targets", mode="before")
    @classmethod
    def _drop_null_targets(cls, given: Any) -> Any:
        """So that `--set targets.churn=null` leaves one out."""
        if isinstance(given, dict):
            return {name: target for name, target in given.items() if target is not None}
        return {} if given is None else given

    @field_validator("model")
    @classmethod
    def _settle_model_for_events(cls, model: ModelConfig, info: ValidationInfo) -> ModelConfig:
        """It is settled here, because pretraining's key has these settings and knows nothing of labels."""
        data = info.data.get("data")
        has_event_labels = any(target.event_label for target in info.data.get("targets", {}).values())
        return model.for_events() if has_event_labels or (data and data.labelled) else model

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        if self.tune.trial and self.tune.trial.target not in self.tasks:
            raise ValueError("tune.trial names a task that the config does not have; remove it")
        for name, target in self.targets.items():
            if any(same_column(column, self.data.label) for column in filter(None, [target.column, *target.where])):
                raise ValueError(
                    f'targets.{name} reads the label "{self.data.label}", which is known only some time after its '
                    "event; give such a target a label file with known_at"
                )
            if target.labels and len(target.labels.entity) not in (0, len(self.data.entity)):
                raise ValueError(f"targets.{name}.labels.entity must name as many columns as data.entity")
            if target.event_label:
                self._keep_event_label_out(name, target.event_label)
            try:
                self.for_task(name)
            except ValidationError:
                raise ValueError(f"targets.{name}.finetune leaves it no length; set steps or epochs there") from None
        return self

    def _keep_event_label_out(self, name: str, label: str) -> None:
        data = self.data
        readers = [(column.name, column.setting) for column in [*data.columns, *data.amount_factors]]
        readers += [(column, f"data.{key}") for key in ("entity", "time", "where") for column in getattr(data, key)]
        readers += [(key, "data.joins") for join in data.joins for key in join.key]
        for other, target in self.targets.items():
            if target.aggregate:
                readers += [(column.name, column.setting) for column in target_columns(other, target)]
        for column, setting in readers:
            if same_column(column, label):
                raise ValueError(
                    f'"{label}" is the label of targets.{name}, which is known only some time after its event; take it '
                    f"out of {setting}"
                )

    @model_validator(mode="after")
    def _check_decisions(self) -> Self:
        data = self.data
        settings = self.evaluate
        for name in ("threshold", "costs"):
            if getattr(settings, name) and not data.labelled:
                raise ValueError(f"evaluate.{name} is for fraud; set data.label or data.label_file, or remove it")
        if (settings.incumbent or settings.slices) and not self.tasks:
            raise ValueError("evaluate.incumbent and evaluate.slices need labels; set data.label, or add a target")
        if settings.incumbent and not data.labelled and len(self.targets) > 1:
            raise ValueError("evaluate.incumbent does not say which target it predicts; set targets.NAME.incumbent")
        for task in self.tasks:
            self._check_incumbent(task)
        if settings.costs and not (data.amount or settings.costs.miss):
            raise ValueError("without data.amount a missed fraud would cost nothing; set evaluate.costs.miss")
        return self

    def _check_incumbent(self, task: str | None) -> None:
        incumbent = self.incumbent_of(task)
        if incumbent is None:
            return
        target = self.targets[task] if task else None
        inputs = [column.name for column in self.data.columns]
        label = target.event_label if target and target.event_label else self.data.label
        if target and target.labels:
            inputs = [*target.numeric, *target.categorical]
            label = target.labels.label
        if any(same_column(incumbent.name, name) for name in inputs):
            place = f"targets.{task}" if target and target.labels else "data"
            raise ValueError(f'{incumbent.setting} "{incumbent.name}" is never an input; take it out of {place}')
        if same_column(incumbent.name, label):
            raise ValueError(f"{incumbent.setting} is the label; name the column with today's score")

    @property
    def tasks(self) -> list[str | None]:
        """What is predicted: None for fraud, if there are fraud labels, and then each target's name."""
        return [None, *self.targets] if self.data.labelled else [*self.targets]

    def for_task(self, task: str | None) -> Self:
        """With a target's own fine-tuning settings moved into `finetune`."""
        if task is None or not self.targets[task].finetune:
            return self
        own = self.targets[task].finetune
        shared = self.finetune.model_dump()
        finetune = FinetuneConfig.model_validate(shared | own | {"plateau": shared["plateau"] | own.get("plateau", {})})
        targets = self.targets | {task: self.targets[task].model_copy(update={"finetune": {}})}
        return self.model_copy(update={"finetune": finetune, "targets": targets})

    def for_finetuning(self, task: str | None) -> Self:
        """As the task's finetune stage reads it."""
        config = self.for_task(task)
        return config if config.finetune.seed is None else config.model_copy(update={"seed": config.finetune.seed})

    def label_delay_of(self, target: str) -> timedelta:
        own = self.targets[target].label_delay
        return self.data.label_delay if own is None else own

    @property
    def target_delay_in_split(self) -> timedelta | None:
        """The longest delay of an `event_label`, where it moves the periods: it exceeds fraud's, and they roll."""
        if self.split.validation_start is not None and self.split.test_start is not None:
            return None
        of_fraud = self.data.label_delay if self.data.labelled else timedelta(0)
        delays = [self.label_delay_of(name) for name, target in self.targets.items() if target.event_label]
        return max((delay for delay in delays if delay > of_fraud), default=None)

    def _alias(self, task: str | None, name: str) -> str:
        return f"t{sorted(self.targets).index(task)}_{name}" if task else name

    def incumbent_of(self, task: str | None) -> Column | None:
        alias = self._alias(task, "incumbent")
        target = self.targets[task] if task else None
        may_be_a_class = target and target.event_label and (target.kind or target.implied_kind) in (None, "multiclass")
        if target and target.incumbent:
            return Column(alias, target.incumbent, f"targets.{task}.incumbent", is_number=not may_be_a_class)
        if self.evaluate.incumbent and task == self.tasks[0]:
            return Column(alias, self.evaluate.incumbent, "evaluate.incumbent", is_number=not may_be_a_class)
        return None

    def columns_to_decide(self, task: str | None) -> tuple[list[Column], list[Column]]:
        """A task's slices and incumbent: those in the table, and those in the target's label file."""
        shared = [Column(f"s{index}", name, "evaluate.slices") for index, name in enumerate(self.evaluate.slices)]
        of_the_task = [
            Column(self._alias(task, f"s{index}"), name, f"targets.{task}.slices")
            for index, name in enumerate(self.targets[task].slices if task else [])
        ]
        if incumbent := self.incumbent_of(task):
            of_the_task.append(incumbent)
        if task and self.targets[task].labels:
            return shared, of_the_task
        return shared + of_the_task, []

    @property
    def table_columns_to_decide(self) -> list[Column]:
        """Those of all tasks."""
        return list(dict.fromkeys(column for task in self.tasks for column in self.columns_to_decide(task)[0]))

    def needs_deciding(self, task: str | None) -> bool:
        """Whether a task has an alert policy, an incumbent or slices, and so a decide stage."""
        return any(self.columns_to_decide(task)) if task else bool(self.evaluate.left_to_decide)

    @property
    def refreshes(self) -> bool:
        """A share of the labels is an experiment, whose model is not for use."""
        return self.evaluate.fresh and self.split.label_share == 1

    def without_secrets(self) -> "Config":
        """For copies that others may see. A tracking URI can hold a password, so it is left out."""
        return self.tracking_at(None)

    def tracking_at(self, uri: str | None) -> "Config":
        return self.model_copy(update={"tracking": self.tracking.model_copy(update={"uri": uri})})
