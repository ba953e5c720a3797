"""Names that the docstring examples use, and the devices that tests run on."""

import numpy as np
import pytest
import torch

import torchgeo_inv as gi


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(gi=gi, torch=torch, np=np)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Where a test puts its inputs."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.device(request.param)
