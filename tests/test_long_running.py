"""What a process that lives for long relies on: flat memory, idle threads, fork and a clean exit."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's process tables")

# Each test has a process of its own, so that other tests' memory and threads do not count.
PRELUDE = """
import gc, os, threading, time
import numpy as np
import strida
from strida import expr as E

def network(width=64, threads=2):
    weights = np.ones((64, width), np.float32)
    return strida.build({"y": E.softmax(E.input("x", ("batch", "length", 64)) @ weights)}, threads=threads)

def ones(batch=2, length=200):
    return np.ones((batch, length, 64), np.float32)

def megabytes():
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
"""


def run(script):
    finished = subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=120)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_memory_is_flat_over_changing_shapes():
    run("""
model, rng = network(), np.random.default_rng(0)
model(ones(30, 30))
def churn(runs):
    for _ in range(runs):
        model(ones(*rng.integers(2, 30, 2)))
    return megabytes()
before, after = churn(600), churn(2500)
assert after < before + 2, (before, after)
""")


def test_memory_and_threads_are_flat_over_loads_and_releases():
    run("""
def churn(loads):
    for _ in range(loads):
        network(width=4096)(ones(2, 8))
        gc.collect()
    return megabytes()
before, after = churn(4), churn(12)
assert after < before + 3, (before, after)
assert threading.active_count() <= 3
""")


def test_an_idle_model_uses_no_processor_time():
    run("""
model = network()
model(ones())
time.sleep(0.2)
before = time.process_time()
time.sleep(0.5)
assert time.process_time() - before < 0.05
""")


def test_runs_work_after_a_fork_even_in_the_middle_of_a_run():
    run("""
import signal, warnings
warnings.simplefilter("ignore", DeprecationWarning)
step, runs = E.input("step", ()), E.parameter(np.array(0), name="runs")
(total,) = E.while_loop(lambda v: v < 5, lambda v: (v + step,), (0.0,))
model, counter = network(), strida.build({"total": total}, updates={runs: runs + 1})
want = model(ones())
counter(1)
threading.Thread(target=counter, args=(0,), daemon=True).start()
threading.Thread(target=lambda: [network(width)(ones()) for width in range(1, 999)], daemon=True).start()
for _ in range(3):
    time.sleep(0.1)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        right = (model(ones()) == want).all() and model(ones(1, 1)).shape == (1, 1, 64) and counter(1) == 5
        os._exit(not right)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
""")


def test_a_child_compiles_after_a_fork_while_another_thread_is_in_llvm():
    run("""
import signal, warnings
import llvmlite.binding as llvm
warnings.simplefilter("ignore", DeprecationWarning)
model, inside = network(), threading.Event()
model(ones())
def linger():
    if not inside.is_set():
        inside.set()
        time.sleep(0.2)
llvm.ffi.register_lock_callback(linger, lambda: None)
threading.Thread(target=llvm.create_context).start()
inside.wait()
if (child := os.fork()) == 0:
    signal.alarm(10)
    os._exit(not np.allclose(network(7)(ones()), 1 / 7))
assert os.waitpid(child, 0)[1] == 0
""")


def test_the_interpreter_exits_with_a_run_in_flight():
    run("""
x, weights = E.input("x", (256, 256)), np.eye(256, dtype=np.float32)
(y,) = E.while_loop(lambda v: v.sum() > 0, lambda v: (v @ weights,), (x,))
model = strida.build({"y": y}, threads=2)
model(-weights)
threading.Thread(target=model, args=(weights,), daemon=True).start()
time.sleep(0.1)
""")


def test_compiling_works_once_the_main_thread_has_ended():
    run("""
import atexit
def serve(width):
    if not np.allclose(network(width)(ones()), 1 / width):
        os._exit(1)
    done.append(width)
done = []
atexit.register(lambda: os._exit(done != [5, 6]))
atexit.register(serve, 6)
threading.Thread(target=lambda: (threading.main_thread().join(), serve(5))).start()
""")


def test_a_fork_while_another_thread_folds_weights_does_not_hang():
    run("""
import signal, warnings
warnings.simplefilter("ignore", DeprecationWarning)
signal.alarm(100)
weights = E.const(np.ones((400, 400), np.float32))
thread = threading.Thread(target=lambda: [(weights @ weights).numpy() for _ in range(40)])
thread.start()
while thread.is_alive():
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
""")
