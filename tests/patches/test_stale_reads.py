"""Reading ZeRO-3's gradients gives this step's, and changes nothing."""

import pytest
from helpers import on_ranks
from script_loops import start, update_of

from ds_gradfix.runtime.status import installed_release
from ds_gradfix.verify.harness.plugin import captured_messages
from ds_gradfix.verify.replay import probe
from ds_gradfix.verify.replay.case import Case
from ds_gradfix.versions import within


@pytest.mark.any_release
@pytest.mark.skipif(within(installed_release(), "<0.12.4"), reason="DeepSpeed has no safe_get_local_grad yet")
@pytest.mark.parametrize("offload", [False, True])
def test_one_rank_may_read_alone_also_in_a_backward(offload):
    def work():
        from deepspeed.utils import safe_get_local_grad

        def read():
            return [float(safe_get_local_grad(param)[0]) for param in engine.parameters()]

        seen = []
        with captured_messages() as warnings:
            engine, _ = start(Case(3, offload=offload, accumulation=2))
            for first, last in (([2.0, 2.0], [2.0, 2.0]), ([4.0, 8.0], [4.0]), ([2.0], [2.0])):
                probe.train(engine, first)
                (loss := engine(last)).register_hook(lambda gradient: read() and None)
                engine.backward(loss)
                seen += [] if probe.rank() else [read()]
                engine.step()
        return seen, update_of(engine), warnings

    assert on_ranks(work) == ([[2.0, 2.0], [4.0, 4.0], [2.0, 0.0]], [8.0, 6.0], [])


@pytest.mark.any_release
@pytest.mark.skipif(within(installed_release(), "<0.12.4"), reason="DeepSpeed has no safe_get_local_grad yet")
@pytest.mark.parametrize("offload", [False, True])
def test_an_unused_parameters_gradient_can_be_edited_in_place(offload):
    def work():
        from deepspeed.utils import safe_get_local_grad

        with captured_messages() as warnings:
            engine, (_, model, *_) = start(Case(3, offload=offload))
            for _ in range(3):
                engine.backward(engine([1.0]))
                safe_get_local_grad(model.layers[1].weight).fill_(2), engine.step()
        return update_of(engine), [text for text in warnings if "reported norm" not in text]

    assert on_ranks(work) == ([3.0, 6.0], [])


@pytest.mark.any_release
@pytest.mark.skipif(within(installed_release(), "<0.15.3"), reason="DeepSpeed has no safe_set_full_grad yet")
@pytest.mark.parametrize(("factor", "update"), [(1, [6.0, 4.0]), (0.5, [2.5, 1.0])])
@pytest.mark.parametrize("offload", [False, True])
def test_gradients_can_be_scaled_after_each_micro_batch(offload, factor, update):
    def work():
        from deepspeed.utils import safe_get_full_grad, safe_set_full_grad

        with captured_messages() as warnings:
            engine, _ = start(Case(3, offload=offload, accumulation=2))
            for gradients in ([2.0, 8.0], [4.0], [2.0], [4.0]):
                engine.backward(engine(gradients))
                for param in engine.parameters():
                    safe_set_full_grad(param, factor * safe_get_full_grad(param))
                engine.step()
        return update_of(engine), warnings

    assert on_ranks(work) == (update, [])


@pytest.mark.any_release
@pytest.mark.skipif(within(installed_release(), "<0.15.3"), reason="DeepSpeed has no safe_set_full_grad yet")
def test_a_gradient_is_not_final_just_because_the_script_has_set_the_boundary():
    def work():
        from deepspeed.utils import safe_get_full_grad, safe_get_local_grad, safe_set_full_grad

        with captured_messages() as warnings:
            engine, (_, model, *_) = start(Case(3, offload=True, accumulation=2))
            first, second = (layer.weight for layer in model.layers)
            for _ in range(2):
                engine.set_gradient_accumulation_boundary(False), engine.backward(engine([2.0]))
                probe.rank() or safe_get_local_grad(second)
                engine.set_gradient_accumulation_boundary(True)
                safe_set_full_grad(first, 3 * safe_get_full_grad(first))
                probe.train(engine, [2.0, 2.0])
        return update_of(engine), warnings

    assert on_ranks(work) == ([8.0, 2.0], [])
