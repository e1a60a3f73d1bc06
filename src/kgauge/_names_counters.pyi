from kgauge.counters.counting import count as count
from kgauge.counters.results import CountedKernel as CountedKernel
from kgauge.counters.results import CountReport as CountReport
