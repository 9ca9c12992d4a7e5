import gc
import threading
import weakref

import pytest
import torch

from batchrules._core import versions, watch

aten = torch.ops.aten


@pytest.mark.parametrize("op", [aten.add_.Tensor, aten.squeeze_.default, aten.__iand__.Tensor])
def test_an_op_that_writes_to_its_first_argument_is_in_place(op):
    assert versions.is_in_place(op)


@pytest.mark.parametrize(
    "op", [aten.add.Tensor, aten.add.out, aten.view.default, aten.__and__.Tensor]
)
def test_other_ops_are_not_in_place(op):
    assert not versions.is_in_place(op)


def test_the_thread_state_holds_a_listener_for_just_as_long_as_it_listens():
    heard, listeners = [], []

    def listen():
        listener = lambda op: heard.append(op)
        listeners.append(weakref.ref(listener))
        with watch.ops(listener):
            gc.collect()
            torch.vmap(torch.sin)(torch.ones(2))
        torch.vmap(torch.cos)(torch.ones(2))

    for thread in (threading.Thread(target=listen) for _ in range(2)):
        thread.start()
        thread.join()
    assert heard.count("aten::sin") >= 2 and "aten::cos" not in heard
    assert [listener() for listener in listeners] == [None, None]
