// Reads a batch of decoded samples. From Python, each of these calls would contend with the program for the GIL.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// One of CUPTI's functions with its filled-in parameters, the field in them that picks a sample, and what it gives.
typedef struct {
  int (*function)(void*);
  void* parameters;
  size_t* index;
  const void* result;
  size_t result_bytes;
} Step;

int kg_read(const Step* step, size_t count, char* results) {
  for (size_t sample = 0; sample < count; sample++) {
    *step->index = sample;
    int status = step->function(step->parameters);
    if (status) return status;
    memcpy(results + sample * step->result_bytes, step->result, step->result_bytes);
  }
  return 0;
}
