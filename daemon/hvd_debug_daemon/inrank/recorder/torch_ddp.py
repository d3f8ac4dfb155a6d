"""DistributedDataParallel, whose collectives are made by native code.

The reducer all-reduces the gradients during the backward pass and waits for them at its end. So
the backward pass that follows a synchronising forward pass is recorded as one collective.
"""

from __future__ import annotations

from _weakref import ref

from .layout import NOTHING

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .torch_groups import ProcessGroups
    from .wrapping import Call

BACKWARD = "DDP backward"


class Ddp:
    def __init__(self, groups: ProcessGroups) -> None:
        self.groups = groups
        # By a reducer's id: its process group, and the reducer itself if it expects a backward
        # pass. A WeakSet's callback would swallow what a signal handler raises.
        self._process_groups: dict[int, ref[Any]] = {}
        self._expected: dict[int, ref[Any]] = {}
        self._device: str | None = None  # until the first reducer is made

    def attach(self) -> None:
        hook, dist = self.groups.hook, self.groups.c10d.torch.distributed
        hook(dist.Reducer, "__init__", self._created)
        hook(dist.Reducer, "prepare_for_backward", self._expect_backward)
        name = "DDP broadcast of bucket order"
        hook(dist.Reducer, "_rebuild_buckets", self._rebuild, _forget_unless_rebuilt, name)
        name = "DDP broadcast of parameters and buffers"
        hook(dist, "_broadcast_coalesced", self._on_group, as_=name)
        hook(dist, "_verify_params_across_processes", self._on_group, as_="DDP check of parameters")

    def _attach_to_backward(self) -> None:
        hook, torch = self.groups.hook, self.groups.c10d.torch
        # Warnings from the engine name the Python frame that called it, so leave that be.
        if hasattr(torch.autograd, "_engine_run_backward"):  # from PyTorch 2.3
            hook(torch.autograd, "_engine_run_backward", self._backward, as_=BACKWARD)
            torch.autograd.graph._engine_run_backward = torch.autograd._engine_run_backward
        else:
            hook(torch._C._ImperativeEngine, "run_backward", self._backward, as_=BACKWARD)
        # This is how a rank in `Join` takes part in the others' backward pass.
        model = torch.nn.parallel.DistributedDataParallel
        hook(model, "_match_all_reduce_for_bwd_pass", self._shadow_backward, as_=BACKWARD)

    def _created(self, call: Call) -> None:
        for value in (*call.args, *call.kwargs.values()):
            if isinstance(value, self.groups.c10d.ProcessGroup):
                self._process_groups[id(call.args[0])] = ref(value)
        if self._device is None:
            self._attach_to_backward()
        _, self._device, _ = self.groups.describe_first_tensor(call.args[1:])

    def _expect_backward(self, call: Call) -> None:
        self._expected[id(call.args[0])] = ref(call.args[0])

    def _backward(self, call: Call) -> None:
        # `torch.autograd.grad` goes through the same method, and wakes no reducer.
        if self._expected and call.kwargs.get("accumulate_grad", True):
            reducers, self._expected = [alive() for alive in self._expected.values()], {}
            for group in {self._process_group(one) for one in reducers if one is not None}:
                self._open(call, group)

    def _shadow_backward(self, call: Call) -> None:
        self._open(call, call.args[0].process_group)

    def _rebuild(self, call: Call) -> None:
        self._open(call, self._process_group(call.args[0]))

    def _on_group(self, call: Call) -> None:
        self._open(call, call.argument(0, "process_group"))

    def _process_group(self, reducer: Any) -> Any:
        reference = self._process_groups.get(id(reducer))
        return reference and reference()

    def _open(self, call: Call, process_group: Any) -> None:
        device = self.groups.ring.dtype("", self._device or "")
        call.open_collective(self.groups.group_of(process_group), NOTHING, NOTHING, device)


def _forget_unless_rebuilt(call: Call) -> None:
    """Every forward pass asks to rebuild the buckets; only the one that did has communicated."""
    if not call.result:
        call.forget()
