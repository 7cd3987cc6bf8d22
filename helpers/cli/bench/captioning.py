"""The paper's FCLN, beside the same weights run plainly."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from helpers.cli.bench.timing import Side, Timing, has_vgg16, layouts, ours, timed, unit
from helpers.core.device import place
from helpers.datasets.bundled import bundled_photos
from helpers.datasets.images import load_image
from helpers.datasets.words import END, Vocabulary
from helpers.densecap.boxes import apply_offsets, clip
from helpers.densecap.configuration import PAPER
from helpers.densecap.fcln import FCLN
from helpers.densecap.localization import grid_lines

BEST = 10  # the two sides are compared on this many of the best regions' confidences


def caption(side: Side) -> Timing:
    """A 720×540 photo and 300 proposals, with the paper's 10,497 words and random heads."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    model = FCLN(Vocabulary([f"w{n}" for n in range(10_497)]), PAPER, pretrained=has_vgg16())
    assert model.proposer
    for head in (model.proposer.output, model.recognition.output):
        torch.nn.init.normal_(head.weight, std=0.003)
    place(model).eval()
    photo = load_image(bundled_photos().find("pool-players")).resize((720, 540))
    if not side.peer:
        timing = ours(side, lambda: model.caption(photo, 300 * side.times, 1, side.precision), 1, 4)
        return replace(timing, answer=unit(timing.answer.scores[:BEST]))
    trials = {layout: timed(partial(plainly, model, photo), 3) for layout in layouts(model)}
    best = min(trials, key=lambda layout: trials[layout][0])
    return Timing(trials[best][0], unit(trials[best][1][:BEST]), best)


@torch.no_grad()
def plainly(model: FCLN, photo: Image.Image) -> Tensor:
    """The release's steps in stock PyTorch. Returns the final scores."""
    from torchvision.ops import nms

    assert model.proposer
    x, head, language = model.preprocess(photo).contiguous(), model.recognition, model.language
    features, size = model.backbone.layers(x), x.new_tensor([x.shape[3], x.shape[2]])
    proposals = model.proposer(features)
    boxes = clip(proposals.boxes[0], size)
    boxes = boxes[nms(boxes, proposals.logits[0], 0.7)[:300]]
    xs, ys = grid_lines(boxes, 7)
    points = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), -1)
    blocks = F.grid_sample(
        features, (2 * points / size - 1).view(1, 300, 49, 2), align_corners=False
    )
    codes = head.fc7(head.fc6(blocks[0].permute(1, 2, 0).flatten(1)).relu()).relu()
    numbers = head.output(codes)
    _, state = language.lstm(language.encode(codes).relu()[:, None])
    words = [torch.full((300, 1), END, device=x.device)]
    for _ in range(PAPER.max_words):
        h, state = language.lstm(language.embed(words[-1]), state)
        words.append(language.output(h).argmax(2))
    kept = nms(clip(apply_offsets(boxes, numbers[:, 1:]), size), numbers[:, 0], 0.3)
    for row in torch.cat(words[1:], 1)[kept].tolist():
        model.vocabulary.decode(row)
    return numbers[kept, 0]
