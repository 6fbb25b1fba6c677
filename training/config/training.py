"""Settings of the two training stages."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from txnflow.training.config.values import Patterns, Section

Beta = Annotated[float, Field(ge=0, lt=1)]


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

    rivals = (("steps", "epochs"), ("warmup_ratio", "warmup_steps"))

    steps: int | None = Field(1000, ge=0)
    """Optimizer updates. `pretrain.steps: 0` trains from scratch."""
    epochs: float | None = Field(None, gt=0)
    """The length in passes over the training events, instead of `steps`."""
    batch_size: int = Field(32, ge=1)
    """The global batch, in windows of `model.window` events."""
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
    """The type to compute in, over fp32 weights. `auto` is bf16 on a GPU that has it, else fp32."""
    loss_scale: Literal["dynamic"] | Annotated[float, Field(gt=0)] = "dynamic"
    """For fp16: `dynamic`, starting from 65,536, or a fixed number."""
    fp32_modules: Patterns = []
    """Regular expressions; a module whose name one of them finds computes in fp32."""
    eval_every: int = Field(100, ge=1)
    """Steps between validations."""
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
    """Predicting each field of the next event. Reads no labels."""

    pinned: str | None = Field(None, alias="from")
    """A MODEL whose pretrained backbone and tokenizer are used instead of training new ones."""
    max_classes: int = Field(128, ge=2)
    """The most classes of one target; a field's rarer tokens share the last."""


class FinetuneConfig(TrainingConfig):
    """Training the fraud head, and the backbone with it."""

    lr: float = Field(0.01, gt=0)
    """AdamW's peak rate."""
    weight_averaging: float = Field(0.98, ge=0, lt=1)
    """The decay of a moving average of the weights, which is what is validated and handed on; 0 turns it off."""
    eval_batches: int | None = Field(150, ge=1)
    """A cap on the batches of a validation. Frauds are kept first, and the sample is weighted."""
    backbone_lr_ratio: float = Field(0.05, gt=0)
    """The rate of a pretrained embedding and backbone, as a share of the head's."""
    head_dropout: float = Field(0.2, ge=0, lt=1)
    """Dropout inside the fraud head."""
    fraud_share: float = Field(0.25, ge=0, le=1)
    """The share of each batch's windows that are drawn around a fraud."""
    head_width: int = Field(128, ge=1)
    """The hidden width of the fraud head."""
