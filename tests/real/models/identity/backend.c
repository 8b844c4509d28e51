// A backend in C that returns its input, and for a request with an id reports custom activities
// around the copy.
// The wheel has no headers, so the functions are declared here. An error is a pointer.

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

void *TRITONBACKEND_RequestId(void *request, const char **id);
void *TRITONBACKEND_RequestTrace(void *request, void **trace);
void *TRITONBACKEND_RequestInput(void *request, const char *name, void **input);
void *TRITONBACKEND_InputProperties(void *input, const char **name, int *dtype,
                                    const int64_t **shape, uint32_t *dimensions, uint64_t *bytes,
                                    uint32_t *buffers);
void *TRITONBACKEND_InputBuffer(void *input, uint32_t index, const void **data, uint64_t *bytes,
                                int *memory, int64_t *device);
void *TRITONBACKEND_ResponseNew(void **response, void *request);
void *TRITONBACKEND_ResponseOutput(void *response, void **output, const char *name, int dtype,
                                   const int64_t *shape, uint32_t dimensions);
void *TRITONBACKEND_OutputBuffer(void *output, void **data, uint64_t bytes, int *memory,
                                 int64_t *device);
void *TRITONBACKEND_ResponseSend(void *response, uint32_t flags, void *error);
void *TRITONBACKEND_RequestRelease(void *request, uint32_t flags);
void *TRITONBACKEND_ModelInstanceReportStatistics(void *instance, void *request, bool success,
                                                  uint64_t start, uint64_t input_end,
                                                  uint64_t output_start, uint64_t end);
void *TRITONSERVER_InferenceTraceReportActivity(void *trace, uint64_t time, const char *name);

enum { RESPONSE_FINAL = 1, RELEASE_ALL = 1 };

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void *copy(void *request, void *response) {
  void *input, *output;
  const int64_t *shape;
  char *to;
  int dtype, memory = 0;
  int64_t device = 0;
  uint32_t dimensions, buffers;
  uint64_t bytes;
  TRITONBACKEND_RequestInput(request, "IN", &input);
  TRITONBACKEND_InputProperties(input, NULL, &dtype, &shape, &dimensions, &bytes, &buffers);
  TRITONBACKEND_ResponseOutput(response, &output, "OUT", dtype, shape, dimensions);
  void *error = TRITONBACKEND_OutputBuffer(output, (void **)&to, bytes, &memory, &device);
  for (uint32_t index = 0; !error && index < buffers; index++) {
    const void *from;
    TRITONBACKEND_InputBuffer(input, index, &from, &bytes, &memory, &device);
    memcpy(to, from, bytes);
    to += bytes;
  }
  return error;
}

void *TRITONBACKEND_ModelInstanceExecute(void *instance, void **requests, uint32_t count) {
  for (uint32_t index = 0; index < count; index++) {
    void *request = requests[index], *response, *trace = NULL;
    uint64_t start = now();
    TRITONBACKEND_ResponseNew(&response, request);
    const char *id;
    TRITONBACKEND_RequestId(request, &id);
    if (*id) TRITONBACKEND_RequestTrace(request, &trace);
    uint64_t input_end = now();
    if (trace) TRITONSERVER_InferenceTraceReportActivity(trace, now(), "COPY_START");
    void *error = copy(request, response);
    if (trace) TRITONSERVER_InferenceTraceReportActivity(trace, now(), "COPY_END");
    uint64_t output_start = now();
    TRITONBACKEND_ResponseSend(response, RESPONSE_FINAL, error);
    TRITONBACKEND_ModelInstanceReportStatistics(instance, request, !error, start, input_end,
                                                output_start, now());
    TRITONBACKEND_RequestRelease(request, RELEASE_ALL);
  }
  return NULL;
}
