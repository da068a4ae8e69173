import torch

from torchcrew.torch_private.autograd import untraced


def doubled(x):
    return x * 2


class Hooks:
    @untraced
    def method(self, x):
        return doubled(x).cos()


@untraced
def function(x):
    return doubled(x).cos()


def test_the_compiler_sees_neither_an_untraced_function_nor_what_it_calls():
    seen = []

    def backend(graph, inputs):
        seen.extend(node.target for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    def step(x, hooks):
        return hooks.method(function(x.sin()).exp()).tanh()

    x = torch.arange(3.0)
    assert torch.equal(torch.compile(step, backend=backend)(x, Hooks()), step(x, Hooks()))
    assert seen == ["sin", "exp", "tanh"]
