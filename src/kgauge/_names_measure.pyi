from kgauge.measure.benchmarks import Case as Case
from kgauge.measure.benchmarks import axes as axes
from kgauge.measure.benchmarks import cases as cases
from kgauge.measure.benchmarks import skip as skip
from kgauge.measure.clock_sync import record_global_timer as record_global_timer
from kgauge.measure.measurement import Measurement as Measurement
from kgauge.measure.sampling import bench as bench
