"""The whole config."""

from pydantic import Field

from txnflow.training.config.data import DataConfig, FeaturesConfig, SplitConfig
from txnflow.training.config.evaluation import EvaluateConfig
from txnflow.training.config.model import ModelConfig
from txnflow.training.config.operations import RuntimeConfig, TrackingConfig
from txnflow.training.config.promotion import PromotionConfig
from txnflow.training.config.study import StudyConfig
from txnflow.training.config.training import FinetuneConfig, PretrainConfig
from txnflow.training.config.values import Section


class Config(Section):
    """Everything that a run needs to know."""

    name: str = Field("txnflow", min_length=1, max_length=100)
    """Names the model in reports, in MLflow and in `NAME@ALIAS`."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds every random choice."""
    data: DataConfig
    split: SplitConfig = SplitConfig()
    features: FeaturesConfig = FeaturesConfig()
    model: ModelConfig = ModelConfig.model_validate({})
    pretrain: PretrainConfig = PretrainConfig.model_validate({})
    finetune: FinetuneConfig = FinetuneConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    promotion: PromotionConfig = PromotionConfig()
    study: StudyConfig = StudyConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    tracking: TrackingConfig = TrackingConfig()

    def without_secrets(self) -> "Config":
        """For copies that others may see. A tracking URI can hold a password, so it is left out."""
        return self.model_copy(update={"tracking": self.tracking.model_copy(update={"uri": None})})
