"""Names that the docstring examples use."""

import numpy as np
import pytest
import torch

import torchgeo_inv as gi


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(gi=gi, torch=torch, np=np)
