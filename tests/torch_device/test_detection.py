"""torchvision's operators, and a whole detector."""

import pytest
import torch
from torchvision import ops
from torchvision.models import detection

import smalt.torch
from support import assert_matches, is_emulated, values

pytestmark = pytest.mark.quick


def random_boxes(count, extent):
    corners = torch.rand(count, 2) * extent
    return torch.cat([corners, corners + torch.rand(count, 2) * extent / 2], 1)


@pytest.mark.parametrize("count", [0, 1, 64, 150, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms(count, dtype, device):
    """Whole coordinates and scores make ties, empty boxes, and overlaps of just the threshold."""
    boxes, scores = random_boxes(count, 12).round().to(dtype), torch.randint(20, [count]).to(dtype)
    for threshold in (0.0, 0.2, 0.5):
        assert_matches(ops.nms, device, boxes.T.contiguous().T, scores, threshold)


@pytest.mark.parametrize("samples", [-1, 2])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_roi_align_and_its_gradient(samples, aligned, dtype, device):
    odd = torch.tensor([[-30.0, -9, 70, 40], [3, 3, 3, 3], [40, 40, 50, 50], [9.1, 6, 2, 1]])
    boxes = torch.cat([random_boxes(3, 14), odd[: 3 if aligned else 4]])
    regions = torch.cat([torch.arange(len(boxes))[:, None] % 2, boxes], 1).to(dtype)
    image = values(2, 5, 7, 3, dtype=dtype).permute(0, 3, 1, 2)
    for chosen in (regions, regions[:0]):
        assert_matches(ops.roi_align, device, image, chosen, (2, 3), 0.5, samples, aligned)


def test_roi_align_is_quick_and_safe_on_wild_regions(device):
    regions = [
        [0, 0, 0, 1e9, 1e9],
        [0, 0, 0, torch.inf, 1],
        [0, torch.nan, 0, 1, 1],
        [5, 0, 0, 1, 1],
    ]
    image = torch.ones(1, 1, 4, 4, device=device)
    assert ops.roi_align(image, image.new_tensor(regions), 1).abs().max() < 1e-12
    with pytest.raises(RuntimeError, match="one dtype, but got Float and Half"):
        ops.roi_align(image, image.new_tensor(regions).half(), 1)
    with pytest.raises(RuntimeError, match=r"N scores, but got \[4, 4\] and \[3\]"):
        ops.nms(image[0, 0], image[0, 0, 0, :3], 0.5)


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_autocast_keeps_coordinates_in_float32(name, device, monkeypatch):
    if name != "roi_align":
        monkeypatch.delenv("SMALT_STRICT")
    image, boxes = torch.randn(1, 4, 8, 8).bfloat16(), random_boxes(3, 5)
    with torch.autocast("smalt", torch.bfloat16):
        pooled = getattr(ops, name)(image.to(device), [boxes.to(device)], 2)
    expected = getattr(ops, name)(image.float(), [boxes], 2)
    torch.testing.assert_close(pooled.cpu(), expected.bfloat16())


def test_mask_r_cnn_detects_as_on_the_cpu_and_trains_under_autocast(device):
    if is_emulated(device):
        pytest.skip("the emulator would take minutes")
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 4
    model = detection.MaskRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=detection.rpn.AnchorGenerator([[8, 16]], [[1.0]]),
        box_head=detection.faster_rcnn.TwoMLPHead(4 * 7 * 7, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(4, [4], 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(4, 4, 3),
        box_detections_per_img=4,
    ).eval()
    image = torch.rand(3, 32, 32)
    expected = model([image])
    assert len(expected[0]["boxes"]) == 4
    found = model.to(device)([image.to(device)])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_device=False)

    target = {"boxes": [[4.0, 4, 20, 20]], "labels": [1], "masks": [[[1] * 32] * 32]}
    target = {name: torch.tensor(value, device=device) for name, value in target.items()}
    with smalt.profile() as report:
        with torch.autocast("smalt", torch.bfloat16):
            assert len(model([image.to(device)])[0]["masks"]) == 4
            losses = model.train()([image.to(device)], [target])
        sum(losses.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert backbone[0].weight.grad.any()
    assert any("RoiAlign" in kernel.name for kernel in report.kernels)
