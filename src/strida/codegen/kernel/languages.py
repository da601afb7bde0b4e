"""The dialect of each GPU language."""

from strida.codegen.kernel.dialects import Dialect
from strida.codegen.kernel.dialects.cuda import Cuda
from strida.codegen.kernel.dialects.opencl import OpenCl
from strida.codegen.kernel.dialects.wgsl import Wgsl

DIALECTS: dict[str, Dialect] = {"cuda": Cuda(), "opencl": OpenCl(), "wgsl": Wgsl()}
