"""Which stacks show a wait for the GPU."""

import pytest

from hvd_debug_daemon.frameworks import Site, horovod
from hvd_debug_proto.device_sync import device_sync
from hvd_debug_proto.mpi_pools import pool_role
from hvd_debug_proto.native_calls import native_call
from hvd_debug_proto.report_pb2 import Frame
from tests.builders import SITE, own


@pytest.mark.parametrize(
    ("line", "below", "name"),
    [
        ("total += loss.item()", "", ".item()"),
        ("x = batch.to(device)", "", "a copy to or from the GPU"),
        ("x = batch.to(device, non_blocking=True)", "", ""),
        ("if torch.isnan(loss):", "", "reading a tensor's value"),
        ("for key, value in table.items():", "", ""),
        ("wait()", "torch/cuda/__init__.py:synchronize", "torch.cuda.synchronize"),
        ("print(loss)", "torch/_tensor_str.py:__init__", "printing a tensor"),
        ("x = next(loader).cuda()", "torch/utils/data/dataloader.py:_get_data", ""),
    ],
)
def test_a_line_or_a_library_frame_names_the_sync(line, below, name):
    file, _, function = below.partition(":")
    library = [Frame(file=f"{SITE}/{file}", function=function)] if below else []
    assert device_sync([own(7, source=line), *library]) == name


@pytest.mark.parametrize("owner", ["", "Stream.", "outer.<locals>."])
def test_a_function_is_recognised_with_or_without_its_class(owner):
    def frames(file, *names):
        return [Frame(file=f"/site-packages/{file}", function=owner + name) for name in names]

    assert device_sync(frames("torch/cuda/streams.py", "synchronize")) == ".synchronize()"
    assert pool_role(frames("mpi4py/futures/_core.py", "server_exec", "call")) == "busy"
    assert (
        horovod.recognise(Site("", frames("horovod/common/basics.py", "init"))).name == "hvd.init"
    )


@pytest.mark.parametrize("symbol", ["PMPI_Allreduce", "MPI_Allreduce_c", "pmpi_allreduce_f08_"])
def test_every_form_of_an_mpi_call_has_one_name(symbol):
    assert native_call([Frame(function=symbol)]).name == "MPI_Allreduce"
