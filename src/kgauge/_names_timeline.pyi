from kgauge.timeline.tracing import Trace as Trace
from kgauge.timeline.tracing import scope_buffer as scope_buffer
from kgauge.timeline.tracing import trace as trace
from kgauge.timeline.zones import zone as zone
