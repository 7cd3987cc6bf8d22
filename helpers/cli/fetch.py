"""seetell fetch"""

from argparse import ArgumentParser, Namespace

from helpers.convnet.pretrained import HUB_MODELS, hub_weights
from helpers.datasets.sources import SOURCES, fetch


def add_arguments(parser: ArgumentParser) -> None:
    sets = [name for name, source in SOURCES.items() if source.url]
    parser.add_argument("names", nargs="+", choices=[*HUB_MODELS, *sets])


def run(options: Namespace) -> None:
    for name in options.names:
        print(f"{name}: {hub_weights(name) if name in HUB_MODELS else fetch(SOURCES[name])}")
