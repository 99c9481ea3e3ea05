"""The convolution template on GPUs.

`schedule` selects a kernel and the format of its packed weights. `tiled_kernel` multiplies tiles in local memory, with
a multiplier from `dot_product` or `tensor_cores`. `direct_kernel` is for groups too narrow to fill a tile.
"""

from collections.abc import Sequence

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.gpu.binding import KernelBinding
from quantal.backends.gpu.builder import Kernel, KernelSignature
from quantal.backends.gpu.device import GpuBackend
from quantal.backends.gpu.templates.convolution.direct_kernel import DirectKernel
from quantal.backends.gpu.templates.convolution.dot_product import DotProductKernel
from quantal.backends.gpu.templates.convolution.layer_kernel import WORKSPACE_SLOT, LayerKernel
from quantal.backends.gpu.templates.convolution.schedule import Method, create_schedule
from quantal.backends.gpu.templates.convolution.tensor_cores import WarpgroupMmaKernel, WarpMmaKernel
from quantal.graph.templates.convolution import Convolution

_KERNEL_CLASSES: dict[Method, type[LayerKernel]] = {
    Method.DIRECT: DirectKernel,
    Method.DOT_PRODUCT: DotProductKernel,
    Method.WARP_MMA: WarpMmaKernel,
    Method.WARPGROUP_MMA: WarpgroupMmaKernel,
}


def compute_workspace_size(backend: GpuBackend, template: Convolution) -> int:
    return create_schedule(template, backend.dialect).workspace_size


def bind_template(backend: GpuBackend, template: Convolution, layouts: Sequence[Layout]) -> BoundKernel:
    return KernelBinding(
        backend, lambda signature: [build_kernel(template, signature)], layouts, constant_slots=[WORKSPACE_SLOT]
    ).run


def build_kernel(template: Convolution, signature: KernelSignature) -> Kernel:
    schedule = create_schedule(template, signature.dialect)
    return _KERNEL_CLASSES[schedule.method](schedule, signature).generate()
