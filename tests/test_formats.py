"""What a release stored must open in every later one. tests/stored/ is never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import TINY, bundled
from safetensors.torch import save_file
from torch.testing import assert_close

from helpers import load_captioner, load_model
from helpers.convnet.loading import save_model
from helpers.convnet.recipe import Recipe
from helpers.convnet.runs import train
from helpers.convnet.training import Trainer
from helpers.core.checkpoints import load_tensors, save_tensors
from helpers.core.files import FORMATS
from helpers.core.paths import shipped
from helpers.core.records import load_record
from helpers.core.settings import as_tuples
from helpers.datasets.annotations import load_regions
from helpers.datasets.folders import class_folder
from helpers.densecap.configuration import Configuration
from helpers.densecap.configuration import Recipe as FCLNRecipe
from helpers.densecap.runs import train as train_fcln
from helpers.densecap.training import Trainer as FCLNTrainer
from helpers.probes.top import load_index

STORED = Path(__file__).parent / "stored" / "v1"


def test_every_format_has_a_stored_sample():
    assert set(FORMATS.values()) == {1}


@pytest.mark.parametrize("name", ["model", "snapshot", "new-head"])
def test_version_1_checkpoints(name):
    model = load_model(STORED / f"{name}.safetensors")
    expected = torch.tensor(json.loads((STORED / "outputs.json").read_text(encoding="utf-8"))[name])
    assert_close(model(model.preprocess(bundled("cow"))).flatten(), expected, atol=2e-3, rtol=2e-2)


def test_a_version_1_run_resumes(classes):
    Path("run").mkdir()
    shutil.copy(STORED / "state.safetensors", "run")
    stored = load_tensors(STORED / "state.safetensors", "training-state")[1]["history"]
    recipe = Recipe(epochs=3, batch_size=6, initialisation="he", learning_rate=1e-3)
    history = train(Trainer(class_folder(classes), TINY, recipe), "run").results["history"]
    assert len(stored) == 1 and history[:1] == stored and len(history) == 3


def test_a_version_1_index_and_record(classes):
    model = load_model(STORED / "model.safetensors")
    index = load_index(STORED / "index.safetensors", model, class_folder(classes))
    assert index.pool == 18 and index.gallery("relu2", [0]).patches.shape == (1, 9, 3, 27, 27)
    record = load_record(STORED / "log.json")
    assert record.kind == "training" and len(record.results["history"]) == 3


def test_a_version_1_captioner_its_run_and_its_regions(described):
    shutil.copy(STORED / "regions.json", described)
    regions = load_regions(described)
    assert regions[0].boxes[0].tolist() == [154, 91, 367, 299] and len(regions) == 4
    said = load_captioner(STORED / "fcln.safetensors").caption_boxes(
        bundled("cow"), [[9, 9, 200, 150]]
    )
    expected = json.loads((STORED / "fcln-outputs.json").read_text(encoding="utf-8"))
    assert said.captions == expected["captions"]
    assert said.scores.tolist() == pytest.approx(expected["scores"], abs=2e-3)

    Path("run").mkdir()
    shutil.copy(STORED / "fcln-state.safetensors", "run/state.safetensors")
    header = load_tensors("run/state.safetensors", "training-state")[1]
    configuration = Configuration(**as_tuples(header["run"]["configuration"]))
    trainer = FCLNTrainer(regions, configuration, FCLNRecipe(**as_tuples(header["run"]["recipe"])))
    history = train_fcln(trainer, "run").results["history"]
    assert history[:1] == header["history"] and len(history) == 2


def test_saving_round_trips(zfnet, church):
    save_model(zfnet, "16.safetensors")
    save_model(zfnet, "8.safetensors", bits=8)
    assert torch.equal(load_model("16.safetensors")(church), zfnet(church))
    assert_close(load_model("8.safetensors")(church), zfnet(church), atol=0.1, rtol=0)


def test_files_that_are_no_checkpoint_are_explained(zfnet):
    save_model(zfnet, "good")
    tensors, header = load_tensors("good", "checkpoint")
    Path("cut").write_bytes(Path("good").read_bytes()[:5000])
    torch.save(zfnet.state_dict(), "pickle")
    save_file(tensors, "foreign")
    save_tensors("future", "checkpoint", tensors, header | {"version": 99})
    save_tensors("hollow", "checkpoint", {}, header)
    causes = {"cut": "cut short", "pickle": "not a safetensors", "foreign": "not a See and Tell"}
    for name, cause in (causes | {"future": "Upgrade", "hollow": "does not hold"}).items():
        with pytest.raises(ValueError, match=cause):
            load_model(name)
    with pytest.raises(FileNotFoundError, match="'zfnet', 'vgg16'"):
        load_model("resnet")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_saved_again_on_windows(encoding):
    Path("a.json").write_text(
        (STORED / "log.json").read_text(encoding="utf-8"), encoding, newline="\r\n"
    )
    assert load_record("a.json") == load_record(STORED / "log.json")


def test_shipped_records_say_what_made_them():
    for path in shipped("data", "results").glob("*.json"):
        record = load_record(path.stem)
        assert record.command.startswith("seetell ") and record.hardware and record.data["photos"]
