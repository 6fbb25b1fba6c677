"""Settings of the network, and of the stages that train and evaluate it."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from txnflow.config.added_fields import Added
from txnflow.config.values import Duration, Names, Patterns, Section

_C, _A = "conv", "attention"
SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"width": 64, "blocks": [_C, _A, _C], "heads": 4, "kv_heads": 2, "mlp_width": 128, "window": 64},
    "small": {
        "width": 256,
        "blocks": [_C, _C, _A, _C, _C, _A, _C, _A],
        "heads": 4,
        "kv_heads": 2,
        "mlp_width": 768,
        "window": 128,
    },
    "base": {
        "width": 512,
        "blocks": [_C, _C, _A] * 4,
        "heads": 8,
        "kv_heads": 4,
        "mlp_width": 1536,
        "window": 512,
    },
}
"""A size's `window` is what `auto` means with fraud labels."""
_MAX_AUTO_WINDOW = 256
Pretext = Literal["next_event", "future", "past", "next_items", "contrastive", "masked"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(gt=0, lt=1)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [] if value is None else [value])


class ModelConfig(Section):
    """The LFM2 backbone. `size` fills in every dimension that is not set."""

    size: Literal["tiny", "small", "base"] = "tiny"
    """`tiny` suits a CPU; `small` (width 256, 8 blocks) and `base` (512, 12) need a GPU."""
    width: int = Field(ge=2)
    """The width of a position's state."""
    blocks: list[Literal["conv", "attention"]] = Field(min_length=1)
    """The kind of each block."""
    heads: int = Field(ge=1)
    """Query heads."""
    kv_heads: int = Field(ge=1)
    """Key and value heads."""
    mlp_width: int = Field(ge=1)
    """The hidden width of each block's MLP."""
    position: Annotated[Literal["auto", "event", "visit"], Added(was="event")] = "auto"
    """What one position of the sequence is. A visit is an entity's events on one day with no pause of over 30 minutes.
    `auto` is `visit` if visits average two events or more, and events have no labels."""
    window: Literal["auto"] | Annotated[int, Field(ge=2)] = "auto"
    """The most positions that the network attends to at once. `auto` covers the training histories of 95% of the
    entities, from 64 up to 256 (512 for `base`). If events have labels it is 64, 128 or 512, by `size`."""
    lookback: Duration = timedelta(days=60)
    """How far before the current fortnight the window of a scored event may reach. It does not limit targets."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_size(cls, given: Any) -> Any:
        if given is not None and not isinstance(given, dict):
            return given
        # Null asks for the size's value, but in an added setting it may be the behaviour from before.
        chosen = {
            name: value
            for name, value in (given or {}).items()
            if value is not None or Added.of(cls.model_fields.get(name))
        }
        return SIZES.get(str(chosen.get("size")), SIZES["tiny"]) | {"window": "auto"} | chosen

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} must be a multiple of twice the {self.heads} heads")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        return self

    def for_events(self) -> Self:
        """Labelled events are scored one by one and in real time, so `auto` means events and a short window."""
        position = "event" if self.position == "auto" else self.position
        window = SIZES[self.size]["window"] if self.window == "auto" else self.window
        return self.model_copy(update={"position": position, "window": window})

    @property
    def max_window(self) -> int:
        """The window, or the longest that `auto` may choose."""
        return max(_MAX_AUTO_WINDOW, self.width) if self.window == "auto" else self.window


class Architecture(ModelConfig):
    """The settings of a network that has been built, in which nothing is `auto` any more."""

    position: Annotated[Literal["event", "visit"], Added(was="event")] = "event"
    window: int = Field(ge=2)


class PlateauConfig(Section):
    """What to do when validation stops improving."""

    action: Literal["stop", "reduce_lr", "grow_batch", "none"] = "stop"
    """Stop early, divide the rate by `factor`, multiply the batch by it, or carry on."""
    patience: int = Field(4, ge=1)
    """Validations in a row without improvement."""
    min_delta: float = Field(0.0, ge=0)
    """A smaller gain does not count as an improvement."""
    factor: int = Field(2, ge=2)
    """The size of a rate cut or a batch increase."""
    max_actions: int = Field(3, ge=1)
    """After this many cuts or increases, the next plateau stops the stage."""


class TrainingConfig(Section):
    """What pretraining and fine-tuning share."""

    alternatives = (("steps", "epochs"), ("warmup_ratio", "warmup_steps"))

    steps: Literal["auto"] | Annotated[int, Field(ge=0)] | None = "auto"
    """Optimizer updates. `auto` follows the size of the data. `pretrain.steps: 0` trains from scratch."""
    epochs: float | None = Field(None, gt=0)
    """The length in passes over the training events, instead of `steps`."""
    batch_size: Literal["auto"] | Annotated[int, Field(ge=1)] = "auto"
    """The global batch, in windows or in a target's examples. `auto` is 32, but fewer windows if they are long for
    the model's width, and up to 256 examples while the backbone is frozen."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` takes the backbone's hidden matrices and leaves the rest to AdamW."""
    lr: float = Field(3e-3, gt=0)
    """AdamW's peak rate."""
    muon_lr: float = Field(0.01, gt=0)
    """Muon's peak rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's betas."""
    weight_decay: float = Field(0.1, ge=0)
    """On matrices only, never on norms or biases."""
    warmup_ratio: float | None = Field(0.05, ge=0, le=1)
    """Warm-up as a share of the steps."""
    warmup_steps: int | None = Field(None, ge=0)
    """Warm-up in steps, instead of `warmup_ratio`."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """The rate after warm-up. `constant` ends with a linear warm-down."""
    min_lr_ratio: float = Field(0.1, ge=0, le=1)
    """The floor at which every schedule ends, as a share of the peak."""
    warmdown_ratio: float = Field(0.2, ge=0, le=1)
    """The share of the steps that `constant` spends warming down."""
    clip_norm: float | None = Field(1.0, gt=0)
    """The largest global gradient norm; null turns clipping off."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the embedding and on each residual branch, with one mask for a whole window."""
    weight_averaging: float = Field(0.0, ge=0, lt=1)
    """The decay of a moving average of the weights, which is what is validated and handed on; 0 turns it off."""
    freeze: Patterns = []
    """Regular expressions; a parameter whose name one of them finds is not trained."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type to compute in, over fp32 weights. `auto` is bf16 where the device has instructions for it."""
    loss_scale: Literal["dynamic"] | Annotated[float, Field(gt=0)] = "dynamic"
    """For fp16: `dynamic`, starting from 65,536, or a fixed number."""
    fp32_modules: Patterns = []
    """Regular expressions; a module whose name one of them finds computes in fp32."""
    eval_every: Literal["auto"] | Annotated[int, Field(ge=1)] = "auto"
    """Steps between validations. `auto` is a tenth of the steps, from 10 to 1,000."""
    eval_batches: int | None = Field(20, ge=1)
    """A cap on the batches of a validation; null uses every event."""
    train_eval_batches: int | None = Field(8, ge=1)
    """The same cap for the training period's metrics, which are taken at each validation."""
    plateau: PlateauConfig = PlateauConfig()

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("it has no length; set steps or epochs")
        return self


class PretrainConfig(TrainingConfig):
    """Learning from the events themselves. Reads no labels."""

    optimizer: Literal["adamw", "muon"] = "muon"
    """`muon` takes the backbone's hidden matrices and leaves the rest to AdamW."""
    lr: float = Field(0.01, gt=0)
    """AdamW's peak rate."""
    muon_lr: float = Field(0.02, gt=0)
    """Muon's peak rate."""
    objectives: Annotated[list[Pretext], OneOrMore, Field(min_length=1), Added(was=["next_event"])] = [
        "next_event",
        "future",
        "next_items",
    ]
    """Any of `next_event`, `future`, `past`, `next_items`, `contrastive` and `masked`, whose losses have equal weight.
    `next_items` applies only to categories with over 1,024 values."""
    pinned: str | None = Field(None, alias="from")
    """A MODEL whose pretrained backbone and tokenizer are used instead of training new ones."""
    max_classes: int = Field(128, ge=2)
    """The most classes of one softmax; a field's rarer tokens share the last. `next_items` tells those apart."""
    pretext_eval_share: Annotated[float, Field(gt=0, le=1), Added(was=1.0)] = 0.25
    """The share of `eval_batches` and `train_eval_batches` on which objectives other than `next_event` are measured.
    They need fewer windows, because every event of theirs counts."""

    @field_validator("objectives")
    @classmethod
    def _in_one_order(cls, given: list[Pretext]) -> list[Pretext]:
        return [name for name in get_args(Pretext) if name in given]


class FinetuneConfig(TrainingConfig):
    """Training a task's head, and the backbone with it."""

    lr: float = Field(0.01, gt=0)
    """AdamW's peak rate."""
    weight_averaging: float = Field(0.98, ge=0, lt=1)
    """The decay of a moving average of the weights, which is what is validated and handed on; 0 turns it off."""
    eval_batches: int | None = Field(150, ge=1)
    """A cap on the batches of a validation. Frauds are kept first, and the sample is weighted."""
    backbone_lr_ratio: Literal["auto"] | Annotated[float, Field(gt=0)] = "auto"
    """The rate of a pretrained backbone as a share of the head's. `auto` is 0 at first, and then tries 0.1."""
    head_dropout: float = Field(0.1, ge=0, lt=1)
    """Dropout inside the head."""
    fraud_share: float = Field(0.25, ge=0, le=1)
    """The share of each batch's windows that are drawn around a fraud."""
    head_width: Literal["auto"] | Annotated[int, Field(ge=1)] = "auto"
    """The hidden width of each member of the head. `auto` is 32, or 64 or 128 from 30,000 frauds or examples."""
    members: Annotated[int, Field(ge=1, le=64), Added(was=0)] = 8
    """The small networks, with shared weights, whose mean is the head."""
    refit: Annotated[bool, Added(was=False)] = True
    """Whether, once all is chosen, the network is trained a little further on training and validation together."""
    seed: Annotated[Annotated[int, Field(ge=0, lt=2**31)] | None, Added(was=None)] = None
    """Seeds fine-tuning alone, which then repeats on the same backbone. By default the config's `seed`."""


class GbdtConfig(Section):
    """The LightGBM baseline."""

    max_rows: int = Field(400_000, ge=100)
    """Above this many training events, negatives are sampled and weighted."""
    max_trees: int = Field(2000, ge=1)
    """The most trees. It stops sooner when validation stops improving."""
    search: Annotated[bool, Added(was=False)] = True
    """For fraud: whether it averages recipes on several feature sets, and the baseline `raw` is fitted."""
    refit: Annotated[bool, Added(was=False)] = True
    """Whether, once all is chosen, it is fitted again on training and validation together."""


class Costs(Section):
    """Alert where the score times the amount plus `miss` is above `review`. Both are in the amount's unit."""

    review: float = Field(gt=0)
    """What one review costs."""
    miss: float = Field(0.0, ge=0)
    """What a missed fraud costs, beside its amount."""


class EvaluateConfig(Section):
    """Model selection, metrics, and which scores are alerts."""

    alternatives = (("alert_rate", "threshold"), ("alert_rate", "costs"), ("threshold", "costs"))

    gbdt: GbdtConfig = GbdtConfig()
    metric: Annotated[Literal["average_precision", "roc_auc", "log_loss"], Added(was="average_precision")] = (
        "average_precision"
    )
    """The metric by which fraud models are selected, promoted and studied. A target has its own `metric`."""
    choice: Annotated[Literal["cautious", "best"], Added(was="best")] = "cautious"
    """`cautious` selects `fused` unless validation clearly favours one model. `best` takes the best figure."""
    alert_rate: Rate | None = None
    """The share of validation events that the threshold flags. By default it is set for the best F1."""
    threshold: Annotated[Rate | None, Added(was=None)] = None
    """The score from which an event is an alert, instead of `alert_rate`."""
    costs: Annotated[Costs | None, Added(was=None)] = None
    """Instead of a threshold."""
    incumbent: Annotated[str | None, Added(was=None)] = None
    """A column with the fraud score of today's system, higher for riskier, to measure beside the candidate models.
    In a config with one target and no fraud labels, it stands for that target's `incumbent`."""
    slices: Annotated[Names, Field(max_length=20), Added(was=[])] = []
    """Columns of the table by whose values every task's test figures are broken down. For a target, the value is
    that of the entity's last event before the cutoff."""
    fresh: Annotated[bool, Added(was=False)] = False
    """Whether, after the test, LightGBM is fitted again on all mature labels."""
    false_positive_rates: Annotated[list[Rate], OneOrMore] = Field([0.001, 0.01], min_length=1)
    """The rates at which recall and money caught are measured."""
    alerts_per_day: int = Field(100, ge=1)
    """The k of entity precision at k: how many entities can be reviewed in a day."""
    exclude_compromised: Duration | None = None
    """Leave out of the metrics entities with a known fraud since this long before `test_start`."""
    resamples: int = Field(500, ge=20, le=100_000)
    """Bootstrap resamples of the entities, for the 95% intervals."""

    @property
    def left_to_decide(self) -> dict[str, Any]:
        """Those of the settings that only the decide stage reads which are in use."""
        names = ("threshold", "costs", "alert_rate", "incumbent", "slices")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def before_deciding(self) -> Self:
        """Without the alert policy, the incumbent and the slices."""
        return self.model_copy(update={name: type(self).model_fields[name].default for name in self.left_to_decide})
