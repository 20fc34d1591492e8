"""A replayed function gives what PyTorch and its autograd give."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu

from modelgrad.compute.capture import RECORDER, Captured
from modelgrad.compute.choices import Choices
from modelgrad.compute.network import Network
from modelgrad.compute.optimizer import Adam
from modelgrad.compute.replay.kernels import Op
from modelgrad.compute.replay.recorder import Recorder, record
from modelgrad.compute.runtime import learning
from modelgrad.compute.scan import scan

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif("not torch.cuda.is_available()"))]
NATIVE = {
    "silu twice": lambda a, b: silu(a) * b + silu(a) + silu(a + b).detach() * silu(b),
    "arithmetic": lambda a, b: (a + 2 * b - a / (3 + b * b) + (1 - a) ** 3).neg(),
    "exp and log": lambda a, b: a.exp() + (b.abs() + 1).log() + (a * a + 1).rsqrt(),
    "squashing": lambda a, b: a.tanh() * b.sigmoid() + silu(30 * a),
    "waves": lambda a, b: a.sin() * b.cos() + torch.special.ndtr(a),
    "choosing": lambda a, b: torch.where((a > b) & (b <= 1), a.relu(), b.clamp(-1, 0.5)),
    "logic": lambda a, b: (
        a * torch.logical_and(a, b.relu()) + b * torch.logical_or(-a.relu(), -b.relu())
    ),
    "fresh": lambda a, b: torch.tensor(1.0).add_(a.sum()) * b,
    "extremes": lambda a, b: torch.maximum(a, b) - torch.minimum(a, -b),
    "mixing": lambda a, b: torch.lerp(a, b, b.detach().sigmoid()).addcmul(a, b, value=0.5),
    "broadcast": lambda a, b: a * b[0] + b[:, :1] + a.mean() * b.sum(0),
    "joining": lambda a, b: torch.stack([torch.cat([a[1:], b[:1]]), b], -1)[..., 0].T * 2,
    "products": lambda a, b: torch.addmm(a[0, :1], a, b.T) @ a,
    "many axes": lambda a, b: (
        (a[:, None, :, None] * b[None, :, None, :]).permute(2, 0, 3, 1).sum(1)
    ),
}
HANDED_BACK = {
    "atan2": lambda a, b: torch.atan2(a, b) * 2,
    "sorting": lambda a, b: a[b[:, 0].argsort()].cumsum(0) + 1,
}


def with_gradients(formula):
    def function(a, b):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        value = formula(a, b)
        return [value, *torch.autograd.grad(value.sin().sum(), (a, b), materialize_grads=True)]

    return function


@pytest.mark.parametrize("name", [*NATIVE, *HANDED_BACK])
@settings(max_examples=8, derandomize=True, deadline=None)
@given(rows=st.integers(1, 9), columns=st.sampled_from([1, 3, 16, 17, 70]))
def test_replay_matches_autograd(name, rows, columns):
    function = with_gradients((NATIVE | HANDED_BACK)[name])
    captured, generator = Captured(function), torch.Generator().manual_seed(0)
    for _ in range(3):
        inputs = torch.randn(2, rows, columns, generator=generator) / 2
        for replayed, exact in zip(captured(*inputs), function(*inputs), strict=True):
            torch.testing.assert_close(
                replayed, exact, rtol=1e-4, atol=1e-4 * exact.abs().max().item() + 1e-6
            )


@pytest.mark.parametrize("name", NATIVE)
def test_common_operations_never_go_back_to_pytorch(name):
    _, program = record(with_gradients(NATIVE[name]), list(torch.ones(2, 3, 4)), Recorder())
    assert all(isinstance(each.op, Op) for each in program.needed())


@pytest.mark.parametrize(
    "bend", [torch.tanh, silu, torch.atan], ids=["tanh", "silu", "handed back"]
)
@pytest.mark.parametrize("scaled", [False, True], ids=["closed", "reads an intermediate"])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (5, 3), (130, 128)])
def test_a_scan_gives_the_values_and_slopes_of_a_plain_loop(bend, scaled, rows, width):
    generator = torch.Generator().manual_seed(0)
    weight = (torch.randn(width, width, generator=generator) / width).requires_grad_()

    def function(first, pushes):
        first, scale = first.detach().requires_grad_(), pushes.mean().exp() if scaled else 1

        def step(x, count, push):
            hidden = bend(x @ weight.T + scale * push)
            return x + hidden, count + 1, hidden.square()

        xs, counts, squares = scan(step, [first, 0 * first.detach()], [pushes], [weight])
        total = (xs.sin() * counts).sum() + squares.sum()
        return [xs, counts, *torch.autograd.grad(total, [first, weight])]

    captured = Captured(function)
    for _ in range(3):
        first, *pushes = torch.randn(7, rows, width, generator=generator)
        weight.data *= 0.9
        for replayed, exact in zip(
            *(f(first, torch.stack(pushes)) for f in (captured, function)), strict=True
        ):
            torch.testing.assert_close(
                replayed, exact, rtol=1e-4, atol=1e-4 * (1 + exact.abs().max().item())
            )


def test_a_longer_scan_is_no_longer_a_program():
    def program(steps):
        recorder = Recorder()
        token = RECORDER.set(recorder)
        summed = lambda xs: scan(lambda total, x: [total + x], [xs[0]], [xs], [])  # noqa: E731
        (totals,), recorded = record(summed, [torch.ones(steps, 2)], recorder)
        RECORDER.reset(token)
        assert totals[-1].tolist() == [steps + 1] * 2
        return recorded.instructions

    assert len(program(3)) == len(program(300))


def test_extreme_numbers_come_out_as_in_pytorch():
    def function(x):
        return [x.tanh(), x.sigmoid(), x.clamp(-1, 1), x.isnan().float()]

    captured = Captured(function)
    x = torch.tensor([-torch.inf, -200, -1e-6, 0, 1e-6, 200, torch.inf, torch.nan])
    captured(torch.zeros(8))
    torch.testing.assert_close(
        list(captured(x)), function(x), equal_nan=True, rtol=1e-5, atol=1e-30
    )


def test_a_function_that_reads_a_value_just_runs():
    captured = Captured(lambda x: [x + 1 if x.sum() > 0 else x - 1])
    assert [captured(torch.tensor([x]))[0].item() for x in (1.0, -1.0, 2.0)] == [2, -2, 3]


def test_a_copy_does_not_share_the_replay():
    captured = Captured(lambda x: [x * 2])
    (first,) = captured(torch.ones(2))
    copy.deepcopy(captured)(torch.zeros(2))
    assert first.tolist() == [2, 2]


@pytest.mark.parametrize("device", DEVICES)
def test_captured_training_follows_pytorchs_adamw(device):
    generator = torch.Generator().manual_seed(0)
    ours = Network([3, 70, 70, 2], generator, members=2, reach=3.0).to(device)
    theirs = copy.deepcopy(ours)
    optimizer = Adam(ours.parameters(), decay=0.1)
    reference = torch.optim.AdamW(theirs.parameters(), 1e-3, (0.9, 0.99), 1e-10, 0.1)

    def update(x):
        optimizer.descend((ours(x) - 5).square().mean(), 1e-3)
        return []

    captured = Captured(update)
    for _ in range(10):
        captured(x := torch.randn(4, 6, 3, generator=generator).to(device))
        reference.zero_grad()
        (theirs(x) - 5).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        reference.step()
    torch.testing.assert_close(
        ours(x), theirs(x), rtol=1e-3, atol=1e-4 if device == "cpu" else 2e-3
    )


def test_a_second_thread_changes_no_bit():
    a, b = torch.randn(2, 3, 450, 450, generator=torch.Generator().manual_seed(0))
    results, threads = [], torch.get_num_threads()
    for count in (1, 2):
        torch.set_num_threads(count)
        with learning():
            captured = Captured(lambda a, b: [(a @ b).tanh() @ b])
            captured(b, a)
            results += [captured(a, b)[0].clone() for _ in range(3)]
    torch.set_num_threads(threads)
    torch.testing.assert_close(results[0], (a @ b).tanh() @ b, rtol=0, atol=1e-2)
    assert all(torch.equal(each, results[0]) for each in results)


def test_a_gradient_that_is_not_finite_moves_nothing():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = Adam([weight])
    optimizer.descend((weight * torch.tensor([1, torch.nan])).sum(), 0.1)
    assert weight.tolist() == [1, 1]
    optimizer.descend(weight.sum(), 0.1)
    assert (weight < 1).all()


def test_each_member_gets_its_own_rows_at_every_time():
    network = Network([1, 1], torch.Generator(), members=2, gain=0.0)
    network.linear.data[:, 0, 0] = torch.tensor([1.0, 10.0])
    assert network(torch.ones(3, 4, 1))[..., 0].tolist() == [[1, 1, 10, 10]] * 3


def test_choices_are_drawn_with_their_probabilities():
    choices, chances = Choices([3, 2]), torch.tensor([0.2, 0.0, 0.8, 0.4, 0.6])
    noise = torch.randn(20_000, 5, generator=torch.Generator().manual_seed(0))
    drawn = choices.sample(chances.expand_as(noise), noise)
    assert (drawn.sum(1) == 2).all()
    torch.testing.assert_close(drawn.mean(0), chances, atol=0.01, rtol=0)
    assert choices.best(torch.tensor([1.0, 3, 3, -1, -2])).tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("shape", [(2, 48, 128, 192), (1, 128, 34, 128), (3, 130, 256, 64)])
@pytest.mark.parametrize("rough", [False, True])
def test_large_products_are_exact_unless_they_may_be_rough(shape, rough):
    batch, rows, inner, columns = shape
    function, generator = with_gradients(lambda a, b: a @ b / 50), torch.Generator().manual_seed(0)
    captured = Captured(function, rough)
    for _ in range(2):
        a = torch.randn(batch, rows, inner, generator=generator)
        b = torch.randn(batch, inner, columns, generator=generator)
        for replayed, exact in zip(captured(a, b), function(a, b), strict=True):
            assert (replayed - exact).norm() < (5e-3 if rough else 1e-5) * exact.norm()


def test_long_maps_that_read_each_other_out_of_step_come_out_right():
    def function(x):
        y = (x * 2 + x.sum()).tanh()
        shifted = y[1:] * x[:-1] + y[:-1]
        y[:-1].mul_(shifted).add_(1)
        return [y * y, shifted.exp() * y[0], torch.cat([x, y]) + 1]

    captured, generator = Captured(function), torch.Generator().manual_seed(0)
    for _ in range(3):
        x = torch.randn(20_001, generator=generator) / 200
        torch.testing.assert_close(list(captured(x)), function(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("columns", range(1, 35))
def test_rows_of_any_width_are_multiplied_and_joined(columns):
    def function(a, b):
        return [torch.cat([a @ b, a[:, 1:], a @ b[:, : 1 + columns // 2]], -1)]

    captured, generator = Captured(function), torch.Generator().manual_seed(columns)
    for _ in range(2):
        a, b = (
            torch.randint(9, shape, generator=generator).float()
            for shape in [(11, columns + 1), (columns + 1, columns)]
        )
        assert torch.equal(captured(a, b)[0], function(a, b)[0])
