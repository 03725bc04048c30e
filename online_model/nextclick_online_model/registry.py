"""Creates models by name."""

from dataclasses import replace

from nextclick_online_model.hybrid.model import HybridModel
from nextclick_online_model.models.base import Model
from nextclick_online_model.models.baselines import PopularityModel, RepeatModel
from nextclick_online_model.models.neighbours import NeighbourModel
from nextclick_online_model.neural.model import NeuralModel
from nextclick_online_model.settings import ModelSettings

MODELS: dict[str, type[Model]] = {
    "hybrid": HybridModel,
    "fapat": NeuralModel,
    "cspm": NeuralModel,
    "neighbours": NeighbourModel,
    "repeat": RepeatModel,
    "popular": PopularityModel,
}


def create_model(settings: ModelSettings, seed: int) -> Model:
    if settings.name not in MODELS:
        from nextclick_online_model.plugins.adapters import create_plugin_model

        return create_plugin_model(settings, seed)
    if settings.name == "hybrid":
        sources = [create_model(replace(settings, name=name, sources=()), seed) for name in settings.sources]
        return HybridModel(settings, seed, sources)
    return MODELS[settings.name](settings, seed)
