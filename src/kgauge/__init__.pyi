from kgauge.errors import CompileError as CompileError
from kgauge.errors import CountersError as CountersError
from kgauge.errors import CuptiError as CuptiError
from kgauge.errors import DeviceError as DeviceError
from kgauge.errors import FuseError as FuseError
from kgauge.errors import InputError as InputError
from kgauge.errors import KgaugeError as KgaugeError
from kgauge.errors import MeasureError as MeasureError
from kgauge.errors import OutOfMemoryError as OutOfMemoryError
from kgauge.errors import ScheduleError as ScheduleError
from kgauge.errors import SetupError as SetupError
from kgauge.errors import StoredDataError as StoredDataError
from kgauge.errors import TraceError as TraceError
from kgauge.errors import TuneError as TuneError
from kgauge.errors import TuningMissError as TuningMissError
from kgauge.errors import UnsupportedError as UnsupportedError
from kgauge.integrations.torch_fuse.backend import torch_backend as torch_backend
from kgauge.measure.checks import close as close
from kgauge.pointwise.fused import Fused as Fused
from kgauge.pointwise.fused import fuse as fuse
from kgauge.pointwise.plan import Plan as Plan
from kgauge.runtime.kernel import Kernel as Kernel
from kgauge.runtime.program import include_dir as include_dir
from kgauge.runtime.selection import current_platform as current_platform
from kgauge.runtime.tensor_maps import TensorMap as TensorMap

__version__: str
