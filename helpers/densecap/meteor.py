"""How alike two phrases are: METEOR 1.5, and a stand-in for it that needs no Java."""

import atexit
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from helpers.datasets.words import SMALL_WORDS, plain

Scorer = Callable[[str, Sequence[str]], float]  # a caption and its references -> 0 to 1

SCORES = {"meteor": "METEOR 1.5", "words": "word score"}


def word_score(caption: str, references: Sequence[str]) -> float:
    """METEOR's formula, against the closest reference, but matching only equal words and plurals.

    It knows no synonyms or paraphrases, so it is not METEOR and is never reported as that.
    """
    return max((_word_score(caption, reference) for reference in references), default=0.0)


@lru_cache(maxsize=1 << 18)
def _word_score(caption: str, reference: str) -> float:
    said, meant = (plain(phrase).replace("-", " ").split() for phrase in (caption, reference))
    pairs: dict[int, tuple[int, float]] = {}  # place in `said` -> place in `meant`, and its worth
    for worth, ending in ((1.0, ""), (0.6, "s")):
        for i, word in enumerate(said):
            taken = {j for j, _ in pairs.values()}
            stem = word.removesuffix(ending)
            free = [
                j for j, w in enumerate(meant) if j not in taken and w.removesuffix(ending) == stem
            ]
            if free and i not in pairs:
                following = pairs[i - 1][0] + 1 if i - 1 in pairs else None
                pairs[i] = (following if following in free else free[0]), worth  # type: ignore[assignment]
    if not pairs:
        return 0.0

    def share(words: list[str], matched: dict[int, float]) -> float:
        weights = [0.25 if word in SMALL_WORDS else 0.75 for word in words]
        return sum(weights[n] * worth for n, worth in matched.items()) / sum(weights)

    precision = share(said, {i: worth for i, (_, worth) in pairs.items()})
    recall = share(meant, dict(pairs.values()))
    chunks = sum(i - 1 not in pairs or pairs[i - 1][0] != j - 1 for i, (j, _) in pairs.items())
    whole = chunks == 1 and len(pairs) == len(said) == len(meant)
    penalty = 0 if whole else 0.6 * (chunks / len(pairs)) ** 0.2
    return (1 - penalty) * precision * recall / (0.85 * precision + 0.15 * recall)


def _jar() -> Path | None:
    found = find_spec("pycocoevalcap")
    folders = found.submodule_search_locations or [] if found else []
    return next((Path(folder, "meteor", "meteor-1.5.jar") for folder in folders), None)


def meteor_problem() -> str:
    """Why METEOR cannot run here, or "" if it can."""
    if not _jar():
        return "METEOR needs `pip install pycocoevalcap`, which ships it."
    if not (java := shutil.which("java")):
        return "METEOR needs Java, and there is no `java` on the PATH."
    # Every Mac has a /usr/bin/java, which only says that Java is not installed.
    if subprocess.run([java, "-version"], capture_output=True).returncode:
        return f"METEOR needs Java, and `{java} -version` fails. Install Java 8 or newer."
    return ""


class Meteor:
    """METEOR 1.5 for English, with normalisation. One Java process answers all questions."""

    def __init__(self) -> None:
        if problem := meteor_problem():
            raise FileNotFoundError(f"{problem} `--score words` works without it.")
        jar = _jar()
        assert jar
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        # Run from its own folder, as it mistakes a space in its path. The options pin the text
        # encoding and the decimal point.
        java = ["java", "-Xmx2G", "-XX:+UseSerialGC", "-Dfile.encoding=UTF-8", "-Duser.language=en"]
        table = ["-a", "data/paraphrase-en.gz"]
        self.process = subprocess.Popen(
            [*java, "-jar", jar.name, "-", "-", "-stdio", "-l", "en", "-norm", *table],
            cwd=jar.parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            encoding="utf-8",
        )
        self.known: dict[tuple[str, str], float] = {}
        atexit.register(self.process.kill)

    def __call__(self, caption: str, references: Sequence[str]) -> float:
        # Plain words hold no line break and no "|||", which would derail the exchange.
        pairs = [(plain(caption), plain(reference)) for reference in references]
        for said, meant in filter(all, pairs):
            if (said, meant) not in self.known:
                counts = self._ask(f"SCORE ||| {meant} ||| {said}")
                self.known[said, meant] = float(self._ask(f"EVAL ||| {counts}", lines=2))
        return max((self.known.get(pair, 0.0) for pair in pairs), default=0.0)

    def _ask(self, question: str, lines: int = 1) -> str:
        assert self.process.stdin and self.process.stdout
        try:
            print(question, file=self.process.stdin, flush=True)
            answers = [self.process.stdout.readline().strip() for _ in range(lines)]
        except OSError:
            answers = [""]
        except KeyboardInterrupt:  # an unread answer would be taken for the next question's
            self.process.kill()
            raise
        if not all(answers):
            self.errors.seek(0)
            raise OSError(f"METEOR stopped. {self.errors.read(500).decode(errors='replace')}")
        return answers[0]


_meteor = cache(Meteor)


def scorer(name: str) -> Scorer:
    """One of `SCORES`."""
    if name not in SCORES:
        raise ValueError(f"The language score is 'meteor' or 'words', not {name!r}.")
    if name == "meteor" and _meteor().process.poll() is not None:
        _meteor.cache_clear()
    return _meteor() if name == "meteor" else word_score
