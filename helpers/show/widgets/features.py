"""Widgets for features over many photos (lessons 05 and 06)."""

from collections.abc import Mapping
from pathlib import Path

import ipywidgets as ui

from helpers.convnet.classifier import Classifier
from helpers.datasets.folders import PhotoSet
from helpers.probes.top import Index, excited_by, look_at_peaks, top_activations
from helpers.show.tiles import mosaic, nine, seen_by, stretch, to_image
from helpers.show.widgets.markup import note, row, tile
from helpers.show.widgets.panel import LayerPicker, ModelPicker, Panel
from helpers.show.widgets.picker import PhotoPanel


class _Indexes(dict[Classifier, Index]):
    """Each model's index of one set of photos, made when it is first asked for."""

    def __init__(self, photos: PhotoSet, ready: tuple[Index, ...]) -> None:
        super().__init__({index.model: index for index in ready})
        self.photos = photos

    def __missing__(self, model: Classifier) -> Index:
        return self.setdefault(model, top_activations(model, self.photos))


class FeatureExplorer(Panel):
    """Any channel's top nine."""

    def __init__(self, photos: PhotoSet, *indexes: Index) -> None:
        self.indexes, self.where = _Indexes(photos, indexes), LayerPicker()
        self.models = ModelPicker(*self.indexes)
        self.start([self.models, *self.where.controls])

    def draw(self) -> str:
        index = self.indexes[self.models.model]
        layer, channel = self.where.choice(index.model)
        gallery, top = index.gallery(layer, [channel]), index.layers[layer]
        projections, patches = nine(gallery, 0, 110)
        winners = zip(top.photos[channel], gallery.values[0], strict=True)
        names = ", ".join(f"{index.photos.paths[n].stem} {v:.1f}" for n, v in winners if v > 0)
        pictures = row(
            tile(projections, f"{layer}, channel {channel}: {gallery.method}", 332),
            tile(patches, "patches", 332),
        )
        return pictures + note(f"{index}: {names or 'this channel never fires'}.")


class PhotoFeatures(PhotoPanel):
    """The channels that a photo excites, what they see in it, and what they usually see."""

    def __init__(self, photos: PhotoSet, *indexes: Index, start: Path | None = None) -> None:
        self.indexes, self.where = _Indexes(photos, indexes), LayerPicker()
        self.start([*self.subject(photos, start, *self.indexes), self.where.layer])

    def draw(self) -> str:
        model, x = self.current()
        index, (layer, _) = self.indexes[model], self.where.choice(model)
        shares = excited_by(index, x, layer)
        here = look_at_peaks(model, x, layer, list(shares))
        usual = index.gallery(layer, list(shares), k=2)
        parts = [tile(seen_by(model, x), "the input", 150)]
        for n, (channel, share) in enumerate(shares.items()):
            tiles = [stretch(here.projections[n, 0], 100), to_image(here.patches[n, 0])]
            tiles += [to_image(patch) for patch in usual.patches[n]]
            parts.append(
                tile(mosaic(tiles, 2, 100), f"channel {channel}: {share:.0%} of its record", 150)
            )
        words = f"Above: {here.method} projection and patch here. Below: the best two of {index}."
        return row(*parts) + note(words)


class EvolutionPlayer(Panel):
    """Five neighbouring channels of a layer, snapshot by snapshot."""

    def __init__(self, indexes: Mapping[int, Index]) -> None:
        self.indexes, self.where = indexes, LayerPicker(layer=2)
        self.epoch = ui.SelectionSlider(options=list(indexes), description="epoch")
        self.play = ui.Play(max=len(indexes) - 1, interval=900)
        ui.jslink((self.play, "value"), (self.epoch, "index"))
        self.start([*self.where.controls, ui.HBox([self.epoch, self.play])])
        self.watch(self.epoch)

    def draw(self) -> str:
        index = self.indexes[self.epoch.value]
        layer, first = self.where.choice(index.model)
        channels = [(first + n) % len(index.layers[layer].values) for n in range(5)]
        gallery, parts = index.gallery(layer, channels, k=1), []
        for n, channel in enumerate(channels):
            pair = mosaic(
                [stretch(gallery.projections[n, 0]), to_image(gallery.patches[n, 0])], 1, 140
            )
            winner = index.photos.paths[int(index.layers[layer].photos[channel, 0])].stem
            parts.append(tile(pair, f"{channel}: {winner}", 140))
        return row(*parts) + note(f"{layer} of {index}.")
