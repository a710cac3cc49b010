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
