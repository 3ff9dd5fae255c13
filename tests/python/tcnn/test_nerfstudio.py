"""nerfstudio's own fields train on Smalt, unmodified. Needs requirements/nerfstudio.txt."""

import sys
from unittest.mock import MagicMock

import pytest
import torch

import smalt
from smalt import tcnn
from tcnn.support import rand

# nerfstudio imports these for its viewer, its logs and its data sets, which no field uses.
UNUSED = (
    "cv2",
    "nerfstudio.data.datamanagers.base_datamanager",
    "torch.utils.tensorboard",
    "torchvision",
    "torchvision.utils",
    "viser",
    "viser.transforms",
)


@pytest.fixture(autouse=True)
def _imports(patched, monkeypatch):
    for name in UNUSED:
        monkeypatch.setitem(sys.modules, name, MagicMock())


def nerfacto(box):
    from nerfstudio.fields.nerfacto_field import NerfactoField

    field = NerfactoField(box, 4, log2_hashmap_size=12, use_pred_normals=True)

    def loss(samples):
        heads = {head.value: y for head, y in field(samples, compute_normals=True).items()}
        return (heads["rgb"] - 0.9).square().mean() + (heads["density"] - 0.2).square().mean()

    return field, loss


def proposal(box):
    from nerfstudio.fields.density_fields import HashMLPDensityField

    field = HashMLPDensityField(box, log2_hashmap_size=12)
    return field, lambda samples: (field.get_density(samples)[0] - 0.2).square().mean()


def sdf(box):
    from nerfstudio.field_components.spatial_distortions import SceneContraction
    from nerfstudio.fields.sdf_field import SDFFieldConfig

    sizes = {"num_layers": 2, "hidden_dim": 64, "hidden_dim_color": 16, "log2_hashmap_size": 12}
    field = SDFFieldConfig(use_grid_feature=True, **sizes).setup(
        aabb=box, num_images=4, spatial_distortion=SceneContraction()
    )

    def eikonal(samples):
        heads = {head.value: y for head, y in field(samples).items()}
        return (heads["gradient"].norm(dim=-1) - 1).square().mean()

    return field, eikonal


@pytest.mark.parametrize("float16", [False, True])
@pytest.mark.parametrize("build", [nerfacto, proposal, sdf])
def test_field_trains(build, float16, place):
    from nerfstudio.cameras.rays import RayBundle

    torch.manual_seed(0)
    with smalt.settings.override(tcnn_float16=float16):
        field, loss = build(torch.tensor([[-1.0] * 3, [1.0] * 3]))
    field.to(place)
    directions = torch.nn.functional.normalize(torch.randn(32, 3))
    rays = RayBundle(-0.4 * directions, directions, torch.ones(32, 1), torch.randint(4, (32, 1)))
    edges = torch.linspace(0, 1, 9, device=place).expand(32, 9)[..., None]
    samples = rays.to(place).get_ray_samples(edges[:, :-1], edges[:, 1:])

    ours = [module for module in field.modules() if isinstance(module, tcnn.modules.Module)]
    largest = max((module.params for module in ours), key=len)
    before, losses = largest.detach().clone(), []
    optimizer = torch.optim.Adam(field.parameters(), 5e-3, eps=1e-15)
    for _ in range(50):
        optimizer.zero_grad()
        losses.append(loss(samples))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert (largest - before).abs().max() > 1e-2


@pytest.mark.filterwarnings("error:.*index this grid")
def test_its_loader_keeps_the_grids_indexing(place, monkeypatch):
    from nerfstudio.field_components.encodings import HashEncoding
    from nerfstudio.pipelines.base_pipeline import Pipeline

    def pipeline():
        made = Pipeline()
        made._model = HashEncoding(3, 16, 65536, log2_hashmap_size=17, hash_init_scale=1)
        return made

    loaded, x = pipeline(), rand(9, 3, device=place)
    monkeypatch.setenv("SMALT_GRID_INDEXING", "1.x")
    saved = pipeline()
    monkeypatch.delenv("SMALT_GRID_INDEXING")
    assert not torch.equal(loaded.model(x), saved.model(x))
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(loaded.model(x), saved.model(x))
