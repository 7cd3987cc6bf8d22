"""The lessons' widgets. They work offline, and each shows its own errors."""

from helpers.show.widgets.building import OwnClasses, VariantBuilder
from helpers.show.widgets.canvas import PhotoCanvas
from helpers.show.widgets.changing import Landmarker, Mover
from helpers.show.widgets.exploring import EvolutionPlayer, FeatureExplorer, PhotoFeatures
from helpers.show.widgets.localizing import AnchorFinder, GridDragger, Suppressor
from helpers.show.widgets.looking import Augmenter, Classify, MapViewer, Occluder, Projector
from helpers.show.widgets.telling import Captioner, Explainer, Judge, Searcher, WordByWord

__all__ = [
    "AnchorFinder",
    "Augmenter",
    "Captioner",
    "Classify",
    "EvolutionPlayer",
    "Explainer",
    "FeatureExplorer",
    "GridDragger",
    "Judge",
    "Landmarker",
    "MapViewer",
    "Mover",
    "Occluder",
    "OwnClasses",
    "PhotoCanvas",
    "PhotoFeatures",
    "Projector",
    "Searcher",
    "Suppressor",
    "VariantBuilder",
    "WordByWord",
]
