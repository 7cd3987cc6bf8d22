"""The probes of a word, on a captioner that has a pointer and a flag for the main subject."""

import math
from dataclasses import replace

import pytest
import torch
from conftest import NAMING, bundled
from torch.testing import assert_close

from helpers.core.pausing import finished
from helpers.datasets.words import Vocabulary
from helpers.densecap.course import SUBJECT, new_captioner
from helpers.densecap.explain import Word, cover_pixels, region_codes, scrambled
from helpers.densecap.pointer import SHARES
from helpers.probes.occlusion import plain_occlusion


@pytest.fixture
def word():
    """The noun of "a dog", to an untrained model that listens to VGG-16's classes."""
    shape = replace(NAMING, pointing=True, subject_weight=0.3)
    model = new_captioner(Vocabulary(["a", "dog", "cat"]), shape).eval().requires_grad_(False)
    model.language.gate.weight.zero_()
    model.language.gate.bias.fill_(0.5)
    photo = bundled("german-shepherd")
    return Word(model, photo, [40, 10, photo.width - 20, photo.height - 10], "a dog", "dog")


@pytest.mark.parametrize("gates", [(1.0, 0.0), (0.0, 1.0)], ids=["box", "photo"])
def test_the_gradient_passes_through_the_class_evidence(word, gates):
    language = word.model.language
    language.encode.weight.zero_()  # the classes are now the only way from the pixels to the word
    language.gate.bias.copy_(torch.tensor(gates))
    word.x = word.x / 4  # faded, or VGG-16 is so sure of a dog that its evidence has no slope
    gradient = word.backwards("gradient")
    step = 1e-3 * gradient / gradient.square().sum()
    down, up = word.probability(torch.cat([word.x - step, word.x + step])).double().logit()
    assert float(up - down) == pytest.approx(2e-3, rel=0.1)
    assert word.backwards("guided").any() and word.backwards("deconvnet").any()

    language.gate.bias.zero_()
    assert not word.backwards("gradient").any()


def test_occlusion_is_the_whole_models_even_where_a_square_flips_the_flag(word):
    model, x = word.model, word.x
    boxes = torch.stack([word.box / 2, word.box])  # the word's codes are not the first
    flag = model.recognition.code + model.configuration.naming
    model.language.encode.weight[:, flag] = 0.5
    codes = region_codes(model, boxes, model.backbone(x))[0, 1]
    margin = model.recognition.subject(codes[: model.recognition.code])
    model.recognition.subject.bias += math.log(SUBJECT / (1 - SUBJECT)) - margin + 1e-3

    covered = finished(cover_pixels(model, x, boxes, 32, 32, "float32"))
    assert covered.clean_logits.shape == (2, flag + 1 + SHARES)
    assert covered.clean_logits[1, flag] and not covered.logits[:, :, 1, flag].all()
    odds = plain_occlusion(lambda one: word.log_odds(model.backbone(one)), x, 32, 32)
    falls = word.log_odds(model.backbone(x)) - odds
    assert_close(word.drops(covered, 1)[::32, ::32], falls, atol=1e-3, rtol=0)


def test_a_scrambled_pointer_no_longer_ties_the_classes_to_their_nouns(word):
    def evidence_for_dog(model):
        nouns, evidence = model.language.offer(codes)
        return evidence[nouns == word.numbers[-1]].sum()

    codes = region_codes(word.model, word.box[None], word.model.backbone(word.x))[0]
    before, (_, broken) = evidence_for_dog(word.model), next(scrambled(word))
    assert evidence_for_dog(broken.model) < before / 2
    assert evidence_for_dog(word.model) == before > 1
