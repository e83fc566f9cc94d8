"""Five times the load that the server can take, for a minute."""

import asyncio
from time import monotonic

import numpy as np
import pytest
import uvloop

from tests.soak.criteria import Criteria, cpu_seconds, memory_mib, scaled
from tests.soak.traffic import Traffic, infer_request, is_right, random_steps
from tests.support.chains import linear, recurrent
from tests.support.manifests import reference_for, save_manifest, save_weights
from tests.support.server import metric, serve

INPUTS, HIDDEN = 4, 512
PEAK = 100  # requests a second, for which the length is chosen
CLIENTS = 48  # enough to fill every batch
CLEAN = {(503, "overloaded", True), (504, "deadline_exceeded", False)}


def peak_throughput(server, requests, seconds):
    """Of whole batches, since replies come in bursts."""
    traffic = uvloop.run(Traffic(server, requests).closed_loop(CLIENTS, seconds))
    assert traffic.count(lambda reply: reply.status != 200) == 0, traffic.outcomes()
    return len(traffic.successes) / (traffic.successes[-1][1] - traffic.start)


def lone_latency_ms(server, requests):
    return uvloop.run(Traffic(server, requests).closed_loop(1, scaled(3, 1))).latency_ms(50)


async def overload(server, requests, rate, seconds):
    memory = []
    sending = asyncio.create_task(Traffic(server, requests).open_loop(rate, seconds))
    while not sending.done():
        memory.append(memory_mib(server))
        await asyncio.wait([sending], timeout=0.25)
    return sending.result(), memory


@pytest.mark.parametrize("timeout_ms", [None, 1000])
def test_overload(tmp_path, rng, timeout_ms):
    gru, head = recurrent(rng, "gru", INPUTS, HIDDEN), linear(rng, HIDDEN, 2)
    save_weights(tmp_path / "heavy/net.safetensors", rnn=gru, head=head)
    save_manifest(tmp_path / "heavy", "gru:rnn", "linear:head")
    seconds, deadline = scaled(60, 3), {"timeout_ms": timeout_ms} if timeout_ms else {}
    title = f"Five times the peak for {seconds} s, with {deadline or 'the default deadline'}"

    with serve(tmp_path, "--threads", 1) as server, Criteria(title) as criteria:
        trial = [infer_request("heavy", [random_steps(rng, 100, INPUTS)], output_steps="last")]
        length = max(1, round(100 * peak_throughput(server, trial, scaled(3, 1)) / PEAK))
        sequences = [random_steps(rng, length, INPUTS) for _ in range(4)]
        patient = [infer_request("heavy", [steps], output_steps="last") for steps in sequences]
        requests = [infer_request("heavy", [steps], output_steps="last", **deadline) for steps in sequences]

        latency_before = lone_latency_ms(server, patient)
        peak_before = peak_throughput(server, patient, scaled(10, 1))
        cpu_before, steps_before = cpu_seconds(server), metric(server, "steps_total")
        traffic, memory = uvloop.run(overload(server, requests, 5 * peak_before, seconds))
        drained = monotonic() - traffic.start - seconds
        cores = (cpu_seconds(server) - cpu_before) / (seconds + drained)
        wasted = 1 - len(traffic.successes) * length / max(1, metric(server, "steps_total") - steps_before)
        latency_after = lone_latency_ms(server, patient)
        peak_after = peak_throughput(server, patient, scaled(10, 1))

        reference = reference_for(tmp_path / "heavy", [gru, head])
        expected = [reference.run([steps], output_steps="last") for steps in sequences]
        wrong = traffic.count(lambda reply: reply.status == 200 and not is_right(reply.body, expected[reply.request]))
        unclean = traffic.count(
            lambda reply: reply.status != 200 and (reply.status, reply.code, reply.has_retry_after) not in CLEAN
        )
        peak, useful = (peak_before + peak_after) / 2, traffic.throughput(0, seconds)
        late = 1000 * np.percentile(traffic.lateness, 99)
        left = metric(server, "queued_requests"), metric(server, "held_bytes")

        criteria.note(f"GRU, H = {HIDDEN}, T = {length}, one thread; {traffic.outcomes()}")
        criteria.note(f"the server used {cores:.2f} cores; much under 1 means that the machine was busy")
        criteria.note(f"{wasted:.0%} of the steps that it ran were for requests that then failed")
        criteria.note(f"successes took p50 {traffic.latency_ms(50):.0f} ms, p99 {traffic.latency_ms(99):.0f} ms")
        criteria.require_at_full_length(
            PEAK / 2 < peak < 2 * PEAK, f"peak: {peak_before:.0f} requests/s before, {peak_after:.0f} after"
        )
        criteria.require_at_full_length(late < 250, f"offered {5 * peak_before:.0f}/s, 99% within {late:.0f} ms of due")
        criteria.require(bool(traffic.successes) and wrong == 0, f"wrong answers: {wrong}")
        criteria.require(unclean == 0, f"failures other than a clean 503 or 504: {unclean}")
        criteria.require_at_full_length(
            useful >= 0.8 * peak, f"useful throughput: {useful:.0f}/s, {useful / peak:.0%} of the peak (at least 80%)"
        )
        criteria.require_flat(memory)
        criteria.note(f"the last reply came {drained:.1f} s after the load ended")
        criteria.require_at_full_length(
            latency_after <= 1.5 * latency_before,
            f"one client's p50: {latency_before:.1f} ms before, {latency_after:.1f} ms after (within 1.5x)",
        )
        criteria.require(left == (0, 0), "left over: {:.0f} requests, {:.0f} bytes".format(*left))
        criteria.require_health(server)
