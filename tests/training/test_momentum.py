import pytest
from torch.testing import assert_close

from fednbo.training import Member, Recipe, train
from tests.training import zoo
from tests.training.zoo import EXACT, PACKED, UNPACKED, build


@pytest.mark.parametrize("clip", [0.3, 50])
@pytest.mark.parametrize("name", ["mlp", "residual", "gru", "branch"])
def test_sgd_with_momentum_and_clipping_is_pytorchs_for_each_member(name, clip):
    factory, shape = (PACKED | UNPACKED)[name]
    model, recipe = build(factory), Recipe(5, optimizer="sgd", momentum=0.9, clip=clip)
    members = {str(n): Member(str(n), 0, 0.05, zoo.rows(n, shape, n)) for n in (3, 20)}
    for trained in train(model, list(members.values()), recipe, engine=EXACT):
        assert_close(trained.weights, dict(zoo.plain_loop(model, members[trained.name], recipe)))
