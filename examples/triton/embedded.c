// A program that has Triton inside it, and sends one request to a model with an FP32 input IN.
// Nothing here is about Spanloom: name it before Triton when linking, or preload it.
//
//   cc embedded.c -o embedded -lspanloom_triton -ltritonserver
//   SPANLOOM_CONFIG=spanloom.toml ./embedded MODEL_REPOSITORY BACKEND_DIRECTORY MODEL

#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

// What it uses of tritonserver.h, which Triton's wheel does not have. Objects are pointers.
void *TRITONSERVER_ServerOptionsNew(void **options);
void *TRITONSERVER_ServerOptionsSetModelRepositoryPath(void *options, const char *path);
void *TRITONSERVER_ServerOptionsSetBackendDirectory(void *options, const char *path);
void *TRITONSERVER_ServerNew(void **server, void *options);
void *TRITONSERVER_ServerInferAsync(void *server, void *request, void *trace);
void *TRITONSERVER_ServerDelete(void *server);
void *TRITONSERVER_ResponseAllocatorNew(void **allocator, void *allocate, void *release, void *start);
void *TRITONSERVER_InferenceRequestNew(void **request, void *server, const char *model, int64_t version);
void *TRITONSERVER_InferenceRequestAddInput(void *request, const char *name, int dtype,
                                            const int64_t *shape, uint64_t dimensions);
void *TRITONSERVER_InferenceRequestAppendInputData(void *request, const char *name, const void *data,
                                                   size_t bytes, int memory, int64_t device);
void *TRITONSERVER_InferenceRequestSetReleaseCallback(void *request, void *callback, void *user);
void *TRITONSERVER_InferenceRequestSetResponseCallback(void *request, void *allocator,
                                                       void *allocator_user, void *callback, void *user);
void *TRITONSERVER_InferenceRequestDelete(void *request);
void *TRITONSERVER_InferenceResponseError(void *response);
void *TRITONSERVER_InferenceResponseDelete(void *response);
const char *TRITONSERVER_ErrorMessage(void *error);
enum { FP32 = 11, CPU_MEMORY = 0, LATEST = -1 };

static void check(void *error) {
  if (error) {
    fprintf(stderr, "error: %s\n", TRITONSERVER_ErrorMessage(error));
    exit(1);
  }
}

static void *allocate(void *allocator, const char *name, size_t bytes, int memory, int64_t device,
                      void *user, void **buffer, void **buffer_user, int *got_memory,
                      int64_t *got_device) {
  *buffer = malloc(bytes);
  *buffer_user = NULL;
  *got_memory = CPU_MEMORY;
  *got_device = 0;
  return NULL;
}

static void *release(void *allocator, void *buffer, void *user, size_t bytes, int memory,
                     int64_t device) {
  free(buffer);
  return NULL;
}

static void on_release(void *request, uint32_t flags, void *done) {
  check(TRITONSERVER_InferenceRequestDelete(request));
  sem_post(done);
}

static void on_response(void *response, uint32_t flags, void *done) {
  check(TRITONSERVER_InferenceResponseError(response));
  check(TRITONSERVER_InferenceResponseDelete(response));
  sem_post(done);
}

int main(int count, char **arguments) {
  if (count != 4) {
    fprintf(stderr, "usage: embedded MODEL_REPOSITORY BACKEND_DIRECTORY MODEL\n");
    return 2;
  }
  void *options, *server, *allocator, *request;
  check(TRITONSERVER_ServerOptionsNew(&options));
  check(TRITONSERVER_ServerOptionsSetModelRepositoryPath(options, arguments[1]));
  check(TRITONSERVER_ServerOptionsSetBackendDirectory(options, arguments[2]));
  check(TRITONSERVER_ServerNew(&server, options));
  check(TRITONSERVER_ResponseAllocatorNew(&allocator, allocate, release, NULL));

  float values[] = {1, 2, 3};
  int64_t shape[] = {3};
  sem_t done;
  sem_init(&done, 0, 0);
  check(TRITONSERVER_InferenceRequestNew(&request, server, arguments[3], LATEST));
  check(TRITONSERVER_InferenceRequestAddInput(request, "IN", FP32, shape, 1));
  check(TRITONSERVER_InferenceRequestAppendInputData(request, "IN", values, sizeof values,
                                                     CPU_MEMORY, 0));
  check(TRITONSERVER_InferenceRequestSetReleaseCallback(request, on_release, &done));
  check(TRITONSERVER_InferenceRequestSetResponseCallback(request, allocator, NULL, on_response, &done));
  check(TRITONSERVER_ServerInferAsync(server, request, NULL));
  sem_wait(&done);
  sem_wait(&done);
  check(TRITONSERVER_ServerDelete(server));
}
