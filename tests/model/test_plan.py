import pytest

import workbench as wb
from tests import tiny
from workbench.recipes.plan import Plan


def test_group_that_does_not_divide_is_refused_with_those_that_do(study):
    architecture = study.add("float")[0].plan.architecture
    linears = {name: (64, 1536 if "down" in name else 576) for name in architecture.linears}
    architecture = architecture.replace(linears=linears)
    with pytest.raises(wb.UserError, match=r"128 does not divide the 576 inputs.*32 or 64,"):
        Plan(wb.Recipe(weights=wb.Int(4, 128)), architecture)


def test_override_that_matches_nothing_is_refused(study):
    with pytest.raises(wb.UserError, match=r"'layers\.3' matches no layer"):
        study.add({"typo": wb.Recipe(overrides={"layers.3": wb.Int(8)})})


def test_rounding_without_weights_is_refused(study):
    with pytest.raises(wb.UserError, match="no weights for gptq"):
        study.add({"forgot the preset": {"rounding": "gptq"}})


def test_sizes_against_the_models_own_tensors(study):
    model = tiny.make_model()
    unquantized, int4 = study.add(["float", "int4-rtn"])
    assert unquantized.plan.parameters == model.num_parameters()
    assert unquantized.mb * 1e6 == pytest.approx(4 * model.num_parameters())

    in_blocks = sum(p.numel() for name, p in model.named_parameters() if name.endswith("proj.weight"))
    vectors = sum(p.numel() for p in model.parameters() if p.ndim == 1)
    assert int4.mb * 1e6 == pytest.approx(in_blocks * 4.5 / 8 + tiny.VOCABULARY * (64 + 4) + 4 * vectors)
