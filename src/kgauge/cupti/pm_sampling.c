// Reads a batch of decoded samples. From Python, each of these calls would contend with the program for the GIL.
#include <cupti_pmsampling.h>
#include <cupti_profiler_host.h>

typedef CUpti_PmSampling_CounterData_GetSampleInfo_Params Info;
typedef CUpti_Profiler_Host_EvaluateToGpuValues_Params Values;

// The functions are passed in, not linked, so that they belong to the copy of CUPTI that the process already uses.
int kg_read(CUptiResult (*get_info)(Info*), Info* info, CUptiResult (*evaluate)(Values*), Values* values, size_t count,
            uint64_t* times, double* results) {
  for (size_t sample = 0; sample < count; sample++) {
    info->sampleIndex = values->rangeIndex = sample;
    values->pMetricValues = results + sample * values->numMetrics;
    CUptiResult status = get_info(info);
    if (status || (status = evaluate(values))) return status;
    times[2 * sample] = info->startTimestamp;
    times[2 * sample + 1] = info->endTimestamp;
  }
  return 0;
}
