import io

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import Ridge

from fednbo import backbones
from fednbo.compilers.base import Given, Need
from fednbo.compilers.warm import LocalFromRidge
from fednbo.errors import InputError
from fednbo.models.dense import Linear
from fednbo.models.pretrained import EfficientNetB0, MobileNetV3Small, Pretrained, ResNet18
from fednbo.schema import Modality, Schema
from fednbo.training import Engine, Member, Recipe, Rows, train
from tests.data.image_files import jpeg
from tests.data.media_files import pretrained

PIXELS = np.random.default_rng(0).integers(256, size=(4, 3, 64, 64), dtype=np.uint8)
RAW = {"image": PIXELS, "landmarks": np.eye(4, 3, dtype=np.float32)}
SCHEMA = Schema(
    modalities={
        "image": Modality(kind="image", shape=(3, 64, 64)),
        "landmarks": Modality(shape=(3,)),
    },
    classes=("no", "yes"),
)


def weights_in(module):
    return sum(parameter.numel() for parameter in module.parameters())


def built(architecture):
    pretrained(architecture.backbone)
    inputs = architecture.encode(RAW, SCHEMA)
    return inputs, architecture.initial(inputs, 2, seed=0)


@pytest.mark.parametrize(
    ("kind", "twin", "late"),
    [
        (ResNet18, "resnet18", lambda model: model.layer4),
        (MobileNetV3Small, "mobilenet_v3_small", lambda model: model.features[9:]),
        (EfficientNetB0, "efficientnet_b0", lambda model: model.features[6:]),
    ],
)
def test_prefix_and_late_blocks_are_the_whole_network_cut_where_the_paper_cuts(kind, twin, late):
    inputs, model = built(architecture := kind(size=64))
    whole = backbones.load_backbone(architecture.backbone)
    mean, spread = (torch.tensor(whole.pretrained_cfg[k])[:, None, None] for k in ("mean", "std"))
    pooled = whole.forward_features((torch.from_numpy(PIXELS) / 255 - mean) / spread).mean((2, 3))
    expected = model.head(torch.cat([pooled, torch.from_numpy(RAW["landmarks"])], 1))
    torch.testing.assert_close(model.train()(inputs), expected, atol=1e-4, rtol=1e-4)
    with torch.device("meta"):
        assert weights_in(model.blocks) == weights_in(
            late(pytest.importorskip("torchvision").models.get_model(twin))
        )


def test_training_moves_the_late_blocks_and_head_but_no_batch_norm():
    inputs, model = built(MobileNetV3Small(size=64))
    member = Member("one", 0, 1e-3, Rows(inputs, torch.tensor([[0], [1], [0], [1]])))
    [trained] = train(model, [member], Recipe(2), None, Engine(device="cpu"))
    for name, before in model.state_dict().items():
        assert torch.equal(trained.weights[name], before) == (".bn" in name), name


def test_the_head_does_not_depend_on_whether_the_backbone_was_already_loaded():
    inputs, model = built(architecture := MobileNetV3Small(size=64))
    backbones.load_backbone.cache_clear()
    assert torch.equal(architecture.initial(inputs, 2, seed=0).head.weight, model.head.weight)


def test_files_and_arrays_of_one_picture_give_the_same_features():
    encoder = MobileNetV3Small(size=32, backbone=pretrained(MobileNetV3Small().backbone)).encoder
    image, files = SCHEMA.modalities["image"], np.array([jpeg([128] * 3)], object)
    grey = np.asarray(Image.new("L", (50, 40), 128))[None, None]
    assert torch.equal(encoder(files, image), encoder(grey, image))
    with pytest.raises(InputError, match="not a whole JPEG"):
        encoder(np.array([files[0][:-200]], object), image)


@pytest.mark.parametrize(
    ("backbone", "part", "message"),
    [
        ("resnet18.a1_in1", "layer4", r"Did you mean 'resnet18\.a1_in1k'"),
        ("resnet18", "layer4", r"no pretrained weights named 'resnet18'.*resnet18\."),
        ("resnet18.a1_in1k", "layer5", "has no 'layer5'"),
    ],
)
def test_a_wrong_name_is_refused_before_any_task_runs(backbone, part, message):
    pretrained("resnet18.a1_in1k")
    with pytest.raises(InputError, match=message):
        Pretrained(backbone=backbone, train_from=part).encoder.fetch()


def test_fetched_weights_load_without_the_network(monkeypatch):
    name = pretrained(MobileNetV3Small().backbone)

    def unreachable(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    assert backbones.fetch_backbone(name).endswith(".safetensors")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    with pytest.raises(InputError, match=r"no network.*hf download timm/"):
        backbones.fetch_backbone(name)


def test_local_from_ridge_starts_each_client_at_its_own_ridge_solution():
    features, labels = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0)), [0, 1] * 3
    fit = [Rows(own, torch.tensor(labels)[:, None]) for own in features]
    model = Linear().initial(features[0], 2, seed=0)
    given = Given(model, SCHEMA, 0, Engine(device="cpu"), ["a", "b"], {Need.FIT_LABELS: fit})
    trained = LocalFromRidge(steps=1, rate=1e-9).compile(given)
    for own, result in zip(features, trained, strict=True):
        design = np.c_[own, np.ones(6)]
        ridge = Ridge(1.0, fit_intercept=False).fit(design, 2 * np.eye(2)[labels] - 1)
        np.testing.assert_allclose(result(own), ridge.predict(design), atol=1e-5)


@pytest.mark.gpu
def test_a_gpu_encodes_image_files_as_the_cpu_does(monkeypatch):
    backbone = pytest.importorskip("timm").create_model("resnet18").eval()
    monkeypatch.setattr("fednbo.models.pretrained.load_backbone", lambda _: backbone)
    encoder = ResNet18(backbone="random-resnet18", size=48).encoder
    files = np.array([encode_png(image) for image in PIXELS] * 20, object)
    modality = Modality(kind="image", shape=(3, 64, 64), storage="bytes")
    actual = encoder(encoder.preprocess(files), modality, torch.device("cuda"))
    torch.testing.assert_close(actual, encoder(files, modality), atol=1e-3, rtol=1e-3)


def test_preprocessing_resizes_as_pillow_does_and_changes_no_feature():
    encoder = MobileNetV3Small(size=48).encoder
    files = np.array([encode_png(image) for image in PIXELS], object)
    expected = [Image.fromarray(image.transpose(1, 2, 0)).resize((48, 48)) for image in PIXELS]
    resized = encoder.preprocess(files)
    np.testing.assert_array_equal(resized.transpose(0, 2, 3, 1), np.stack(expected))
    pretrained(encoder.backbone)
    modality = SCHEMA.modalities["image"]
    assert torch.equal(encoder(resized, modality), encoder(PIXELS, modality))


def encode_png(pixels):
    Image.fromarray(pixels.transpose(1, 2, 0)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
