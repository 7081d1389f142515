"""Executes a generated program as skill code. Each executed node has a unique label."""

import asyncio
import random
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from depute import RetryPolicy, TaskFailed
from depute.engine.replay.branches import TaskEvicted
from depute.skills.signature import Injected
from simulation.compensations import RESERVATION_SUFFIX, UNDO_PREFIX
from simulation.programs import STEP_STYLES, UNANSWERED_QUESTION, scale_duration


class PaymentDeclined(Exception):
    def __init__(self, label, code):
        super().__init__(f"{label} was declined")
        self.code = code


async def pay(runtime, label, amount=0):
    """The provider applies the effect at a random time while the step runs."""
    world = runtime.config.world
    await asyncio.sleep(world.draw_step_duration())
    receipt = pay_now(runtime, label, amount)
    await asyncio.sleep(world.draw_step_duration())
    return receipt


def pay_now(runtime, label, amount):
    return runtime.config.request_payment(runtime.idempotency_key, label, amount)


async def pay_unreliably(runtime, label):
    """The provider's first response is lost."""
    receipt = await pay(runtime, label)
    if runtime.config.world.is_first_response(label):
        raise ConnectionError(label)
    return receipt


async def sleep_checked(runtime, seconds):
    """Sleep on a durable timer, and report a divergence if it fires early."""
    due_at = await runtime.now() + timedelta(seconds=seconds)
    await runtime.sleep(seconds)
    runtime.config.check_not_early(due_at)


@dataclass
class Invoice:
    label: str
    amount: int
    payment_count: int = 0

    async def settle(self, runtime):
        receipt = await pay(runtime, self.label, self.amount)
        self.payment_count += 1
        return receipt


class Interpreter(Injected):
    """Runs one scope: the skill's function, or the function of a step that makes runtime calls."""

    def __init__(self, runtime, scope=""):
        self.runtime, self.process, self.scope = runtime, runtime.config, scope
        self.is_racy = self.process.world.program.is_racy
        self.trace = self.process.world.start_trace(scope)

    @property
    def amount(self):
        """In a racy program, it changes if the branches interleave differently."""
        return len(self.trace.observations) if self.is_racy else 0

    async def run_scope(self, node):
        try:
            result = await self.execute(node, f"{self.scope}n")
        except Exception as error:
            result = self.describe(error)
        self.process.world.end_trace(self.trace)
        return result

    async def execute(self, node, label):
        try:
            return await getattr(self, f"run_{node.kind}")(node, label)
        except (PaymentDeclined, TaskFailed) as error:
            description = self.observe(label, self.describe(error), is_result=not node.children)
            if self.is_racy and node.variant % 4:
                raise
            return description
        finally:
            if not isinstance(sys.exception(), TaskEvicted):  # an eviction unwinds the function, by design
                self.process.check_running(f"the finally block of {label}")

    def observe(self, label, value, *, is_result=True):
        self.process.check_running(f"the code after {label}")
        self.process.world.record_observation(self.trace, label, value, is_result)
        return value

    def describe(self, value):
        match value:
            case ExceptionGroup():
                return [self.describe(error) for error in value.exceptions]
            case PaymentDeclined():
                return [str(value), value.code]
            case TaskFailed() | asyncio.CancelledError():
                return type(value).__name__
            case BaseException():
                self.process.world.report_divergence(f"the skill received {value!r}")
                return None
        return value

    def create_coroutines(self, node, label):
        return [self.execute(child, f"{label}.{index}") for index, child in enumerate(node.children)]

    def create_tasks(self, node, label):
        return [asyncio.create_task(coroutine) for coroutine in self.create_coroutines(node, label)]

    async def join(self, awaitables):
        return [self.describe(value) for value in await asyncio.gather(*awaitables, return_exceptions=True)]

    # Runtime calls

    async def run_step(self, node, label):
        runtime, amount = self.runtime, self.amount
        order, invoice = {"label": label, "amount": amount}, Invoice(label, amount)
        function, *args = {
            "arguments": [lambda *args: pay(runtime, *args), label, amount],
            "closure": [lambda: pay(runtime, label, amount)],
            "mutable_closure": [lambda: pay(runtime, **order)],
            "partial": [partial(pay, runtime, label, amount=amount)],
            "method": [invoice.settle, runtime],
            "default": [lambda payee=label: pay(runtime, payee, amount)],
            "sync": [pay_now, runtime, label, amount],
        }[STEP_STYLES[node.variant % len(STEP_STYLES)]]
        return self.observe(label, [await runtime.step(function, *args), invoice.payment_count])

    async def run_identical_step(self, node, label):
        runtime = self.runtime
        self.observe(label, await runtime.step(lambda: pay(runtime, None)))

    async def run_closure_loop(self, node, label):
        runtime, receipts = self.runtime, []
        for payee in (f"{label}.a", f"{label}.b"):
            receipts.append(self.observe(payee, await runtime.step(lambda: pay(runtime, payee))))  # noqa: B023
        return receipts

    async def run_set_loop(self, node, label):
        """Iterate in an order that differs between processes, as that of a set of strings does."""
        runtime, receipts = self.runtime, {}
        for payee in random.Random(self.process.world.hash_seed).sample("abcd", 4):
            receipts[payee] = await runtime.step(lambda: pay(runtime, payee))  # noqa: B023
        return self.observe(label, [receipts[payee] for payee in sorted(receipts)])

    async def run_mutating_steps(self, node, label):
        runtime, payees, lengths, total = self.runtime, [], {}, 0
        events = []  # changed by the steps and by the branches that run them

        async def pay_and_record(payee):
            nonlocal total
            await pay(runtime, payee)
            payees.append(payee)
            events.append(f"paid {payee}")
            lengths[payee] = len(payee)
            total += 1

        async def start_after(seconds, payee):
            await asyncio.sleep(seconds)
            events.append(f"started {payee}")
            await runtime.step(pay_and_record, payee)
            events.append(f"ended {payee}")

        if node.variant % 2:
            async with asyncio.TaskGroup() as group:
                for index in range(3):
                    group.create_task(start_after(index * min(node.seconds, 0.02), f"{label}.{index}"))
        else:
            for name in "ab":
                await runtime.step(pay_and_record, f"{label}.{name}")
        if not len(payees) == len(lengths) == total == 2 + node.variant % 2:
            self.process.world.report_divergence(f"{label} has payees={payees}, lengths={lengths}, total={total}")
        self.observe(label, list(payees))
        return [sorted(payees), lengths, total, sorted(events)]

    async def run_failing_step(self, node, label):
        runtime = self.runtime

        async def pay_and_raise():
            raise PaymentDeclined(await pay(runtime, label), node.variant)

        await runtime.step(pay_and_raise)

    async def run_retried_step(self, node, label):
        """The provider's response is lost once. The retry must have the same idempotency key."""
        runtime = self.runtime
        while True:
            try:
                return self.observe(label, await runtime.step(lambda: pay_unreliably(runtime, label)))
            except ConnectionError:
                await asyncio.sleep(node.seconds)

    async def run_step_with_retry_policy(self, node, label):
        retrying = self.runtime.with_options(retry=RetryPolicy(initial_interval=scale_duration(node)), timeout=100)
        return self.observe(label, await retrying.step(pay_unreliably, self.runtime, label))

    async def run_delegation_with_retry_policy(self, node, label):
        """The parent or the child retries. Neither may repeat the child's first payment."""
        if node.variant % 2:
            return self.observe(label, await self.runtime.delegate("child.transfer_with_retry", {"label": label}))
        retrying = self.runtime.with_options(retry=RetryPolicy(initial_interval=scale_duration(node)))
        return self.observe(label, await retrying.delegate("child.transfer_unreliably", {"label": label}))

    async def run_named_step(self, node, label):
        runtime, amount = self.runtime, self.amount
        return self.observe(label, await runtime.with_options(name="payment").step(lambda: pay(runtime, label, amount)))

    async def run_patch(self, node, label):
        """The code has had the patch from the start, so no crash may select the old path."""
        if not await self.runtime.is_patched(f"patch {label}"):
            self.process.world.report_divergence(f"is_patched returned False at {label}")
        return await self.run_step(node, label)

    async def run_delegation(self, node, label):
        arguments = {"label": label, "amount": self.amount, "asks": node.variant % 3 == 0, "fails": node.variant < 60}
        return self.observe(label, await self.runtime.delegate("child.transfer", arguments))

    async def run_map(self, node, label):
        items = [
            {
                "label": f"{label}.{index}",
                "amount": 0,
                "asks": node.variant % 7 == index,
                "fails": node.variant % 5 == index,
            }
            for index in range(3)
        ]
        results = await self.runtime.map("child.transfer", items, max_concurrency=2, return_exceptions=True)
        return self.observe(label, [self.describe(result) for result in results])

    async def run_reservation(self, node, label):
        runtime, label = self.runtime, label + RESERVATION_SUFFIX
        if node.variant % 3:
            receipt = await runtime.step(pay, runtime, label)
            runtime.add_compensation(lambda: pay(runtime, UNDO_PREFIX + label))
        else:
            arguments = {"label": label, "amount": 0, "asks": False, "fails": False}
            receipt = await runtime.delegate("child.transfer", arguments)
            undo = {"label": UNDO_PREFIX + label, "asks": node.variant % 2 == 0}
            runtime.add_compensation("child.transfer", arguments | undo)
        return self.observe(label, receipt)

    async def run_question(self, node, label):
        return self.observe(label, await self.runtime.ask_caller(f"{label}?" if node.variant % 3 else "Continue?"))

    async def run_timer(self, node, label):
        seconds = scale_duration(node)
        if node.variant % 2:
            await sleep_checked(self.runtime, seconds)
        else:
            due_at = await self.runtime.now() + timedelta(seconds=seconds)
            await self.runtime.sleep_until(due_at)
            self.process.check_not_early(due_at)
        return self.observe(label, None)

    async def run_timed_question(self, node, label):
        """In a racy program the answer competes with the timeout. In any other, the user does not answer."""
        seconds = scale_duration(node)
        due_at = await self.runtime.now() + timedelta(seconds=seconds)
        try:
            question = f"{label}?" if self.is_racy else UNANSWERED_QUESTION
            return self.observe(label, await self.runtime.ask_caller(question, timeout=seconds))
        except TimeoutError:
            self.process.check_not_early(due_at)
            return self.observe(label, "no answer")

    async def run_signals(self, node, label):
        """The user sends each of two signals twice. A wait that the skill cancels must not lose one."""
        runtime, values = self.runtime, []
        self.process.world.start_signal_sender(label)
        while len(values) < 2:
            with suppress(TimeoutError):
                async with asyncio.timeout(max(node.seconds, 0.1) if node.variant % 2 else None):
                    values.append(self.observe(label, await runtime.wait_for_signal(label, returns=int)))
        with suppress(TimeoutError):
            values.append(await runtime.wait_for_signal(label, timeout=scale_duration(node)))
        if values != [0, 1]:
            self.process.world.report_divergence(f"{label} received the signals {values}")
        return self.observe(label, values)

    async def run_sleeping_delegation(self, node, label):
        arguments = {"label": label, "seconds": scale_duration(node)}
        return self.observe(label, await self.runtime.delegate("child.transfer_later", arguments))

    async def run_journaled_values(self, node, label):
        self.observe(label, await self.runtime.now())
        self.observe(label, await self.runtime.uuid4())

    async def run_state_change(self, node, label):
        labels = self.observe(label, await self.runtime.state.change("labels", lambda old: [*old, label], []))
        if labels.count(label) != 1 or labels[-1] != label:
            self.process.world.report_divergence(f"state.change at {label} returned {labels}")

    async def run_state_round_trip(self, node, label):
        state = self.runtime.state
        before = self.observe(label, await state.get(label))
        self.observe(label, await state.update({label: self.amount}))
        return [before, self.observe(label, await state.get(label))]

    async def run_store_round_trip(self, node, label):
        store = self.runtime.store
        before = self.observe(label, await store.get("amounts", label))
        self.observe(label, await store.put("amounts", label, self.amount))
        return [before, self.observe(label, await store.get("amounts", label))]

    async def run_nested_step(self, node, label):
        runtime = self.runtime

        async def run_children():
            return await Interpreter(runtime, f"{label}/").run_scope(node._replace(kind="sequence"))

        return self.observe(label, await runtime.step(run_children))

    # Control flow

    async def run_sleep(self, node, label):
        await asyncio.sleep(node.seconds)
        return self.observe(label, None, is_result=False)

    async def run_sequence(self, node, label):
        return [await self.execute(child, f"{label}.{index}") for index, child in enumerate(node.children)]

    async def run_gather(self, node, label):
        if node.variant % 2 or self.scope:  # a branch that outlives its step is not replayed
            return await self.join(self.create_coroutines(node, label))
        return await asyncio.gather(*self.create_coroutines(node, label))

    async def run_task_group(self, node, label):
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(coroutine) for coroutine in self.create_coroutines(node, label)]
        except ExceptionGroup as errors:
            return self.observe(label, self.describe(errors), is_result=False)
        return [task.result() for task in tasks]

    async def run_as_completed(self, node, label):
        tasks = self.create_tasks(node, label)
        try:
            async for task in asyncio.as_completed(tasks):
                self.observe(label, tasks.index(task), is_result=False)
        except asyncio.CancelledError:
            await self.cancel_tasks(tasks)
            raise
        return await self.join(tasks)

    async def run_semaphore(self, node, label):
        semaphore = asyncio.Semaphore(1 + node.variant % 2)

        async def execute_limited(index, child):
            async with semaphore:
                return await self.execute(child, f"{label}.{index}")

        return await self.join(execute_limited(index, child) for index, child in enumerate(node.children))

    async def run_worker_pool(self, node, label):
        queue = list(enumerate(node.children))

        async def run_worker():
            while queue:
                index, child = queue.pop(0)
                await self.execute(child, f"{label}.{index}")

        return await self.join([run_worker(), run_worker()])

    async def run_timeout(self, node, label):
        try:
            async with asyncio.timeout(node.seconds):
                return await self.run_sequence(node, label)
        except TimeoutError:
            return self.observe(label, "timeout", is_result=False)

    async def run_wait_for(self, node, label):
        try:
            return await asyncio.wait_for(self.join(self.create_coroutines(node, label)), node.seconds)
        except TimeoutError:
            return self.observe(label, "timeout", is_result=False)

    async def run_wait_first(self, node, label):
        return await self.join(await self.wait_for_tasks(node, label, return_when=asyncio.FIRST_COMPLETED))

    async def run_wait_timeout(self, node, label):
        return await self.join(await self.wait_for_tasks(node, label, timeout=node.seconds))

    async def run_cancel_and_retry(self, node, label):
        """The retry of a cancelled step must have the same idempotency key."""
        runtime, payee = self.runtime, f"{label}.retried"
        task = asyncio.create_task(runtime.step(pay, runtime, payee))
        try:
            await self.execute(node.children[0], f"{label}.0")
        finally:
            await self.cancel_tasks([task])
        return self.observe(label, await runtime.step(pay, runtime, payee)) if task.cancelled() else task.result()

    async def run_cancel_losers(self, node, label):
        if node.variant % 2 == 0:
            return await self.run_cancel_and_retry(node, label)
        return await self.cancel_tasks(await self.wait_for_tasks(node, label, return_when=asyncio.FIRST_COMPLETED))

    async def wait_for_tasks(self, node, label, **options):
        tasks = self.create_tasks(node, label)
        try:
            await asyncio.wait(tasks, **options)
        except asyncio.CancelledError:
            await self.cancel_tasks(tasks)
            raise
        self.observe(label, [task.done() for task in tasks], is_result=False)
        return tasks

    async def cancel_tasks(self, tasks):
        for task in tasks:
            task.cancel()
        return await self.join(tasks)
