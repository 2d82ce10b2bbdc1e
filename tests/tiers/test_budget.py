"""Budgets against measured memory. Each scenario has a process of its own."""

import sys

import pytest
from scenarios import scenario

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="resets the peak through /proc")


def test_offload_frees_the_memory_and_holds_the_budget():
    found = scenario("""
net, x = mlp(width=2048, layers=16), torch.randn(64, 2048)
expected = net(x)
tt.offload(net, ram="64MiB", example=x)
after = (hardware.restart_peak() - start) / 2**20
same = all(torch.allclose(net(x), expected, atol=1e-5) for _ in range(3))
print(json.dumps([after, added(), resident(), same]))
""")
    after, peak, resident, same = found
    assert after <= peak <= 64 and resident > 40 and same


def test_weights_give_way_to_a_larger_batch_and_come_back():
    found = scenario("""
net = tt.offload(mlp(width=1024, layers=48), ram="128MiB", example=torch.randn(1, 1024))
planned = resident()
hardware.restart_peak()
with warnings.catch_warnings():
    warnings.simplefilter("error")
    net(torch.randn(4096, 1024))
pressed, peak = resident(), added()
for _ in range(40):
    net(torch.randn(1, 1024))
print(json.dumps([planned, pressed, peak, resident()]))
""")
    planned, pressed, peak, regained = found
    assert pressed < planned - 32 and regained > planned - 16
    assert peak <= 128 + 16  # The input is the caller's.


@pytest.mark.slow
def test_work_that_cannot_fit_gets_one_warning_that_names_the_excess():
    messages, resident = scenario("""
net = tt.offload(mlp(width=1024, layers=12), ram="32MiB")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        net(torch.randn(8192, 1024))
print(json.dumps([[str(w.message) for w in caught], resident()]))
""")
    assert len(messages) == 1 and 'ram="32MiB" is passed by' in messages[0] and resident < 1


def test_what_the_program_allocates_between_passes_is_not_the_models():
    before, after = scenario("""
net = tt.offload(mlp(width=1024, layers=24), ram="64MiB")
before, data = resident(), []
warnings.simplefilter("error")
for _ in range(4):
    data.append(torch.ones(50 << 20, dtype=torch.uint8))
    net(torch.randn(16, 1024))
print(json.dumps([before, resident()]))
""")
    assert before == after > 32


def test_saving_loading_and_quantizing_stay_within_the_budget(tmp_path):
    peaks = scenario(f"""
net = tt.offload(mlp(width=4096, layers=4), ram="64MiB")
hardware.restart_peak()
tt.save(net, {str(tmp_path)!r})
peaks = [added()]
del net
with torch.device("meta"):
    net = mlp(width=4096, layers=4)
tt.load(net, {str(tmp_path)!r}, ram="64MiB")(torch.randn(4, 4096))
peaks.append(added())
tt.quantize(net, "int8")(torch.randn(4, 4096))
print(json.dumps([*peaks, added()]))
""")
    assert max(peaks) <= 64
