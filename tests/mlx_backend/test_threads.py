"""Training in a worker thread leaves nothing that could abort the process at exit."""

import threading
from unittest import mock

import mlx.core as mx
import pytest

import mlx_backend as optim


@pytest.mark.parametrize(
    "work",
    [lambda x: optim.SGD(0.5).apply_gradients(x, x), lambda x: optim.clip_grad_norm(x, 1.0)[0]],
    ids=["step", "clip_grad_norm"],
)
def test_a_worker_is_cleaned_up_before_it_is_joined_and_its_results_last(work):
    clear, cleared, results = mx.clear_streams, [], []

    def clear_streams():
        cleared.append(threading.get_ident())
        clear()

    def train():
        results.append(work(mx.array([2.0])))
        mx.async_eval(results)

    with mock.patch.object(mx, "clear_streams", clear_streams):
        (thread := threading.Thread(target=train)).start()
        thread.join()
    assert cleared == [thread.ident]
    assert results[0].item() == work(mx.array([2.0])).item() == 1
