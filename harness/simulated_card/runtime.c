/* As much of the CUDA runtime and driver as torch calls, over ordinary RAM.
 *
 * It is loaded before torch, so these functions are found before the real ones. card.py reads
 * and sets the variables.
 */
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <driver_types.h>

char name[256];
size_t capability;
size_t capacity, used; /* bytes, as the driver counts them */
size_t pool_waste;     /* percent that cudaMallocAsync's pool holds beyond what is in use */
size_t waits, launches;
size_t capturing, captures; /* the stream that is capturing, and the latest graph's number */
void (*on_replay)(size_t graph);

static __thread int last_error;
static int fail(int error) { return last_error = error; }
int cudaGetLastError() { int error = last_error; last_error = 0; return error; }
int cudaPeekAtLastError() { return last_error; }

/* Calls with nothing to do: all work is finished by the time that it is queued. */

static size_t handles = 4096;
#define SUCCEEDS(call) int call() { return 0; }
#define MAKES_HANDLE(call) int call(size_t *h) { *h = __sync_add_and_fetch(&handles, 16); return 0; }
#define GIVES(call, value) int call(int *out) { *out = value; return 0; }
#define LAUNCHES(call) int call() { launches++; return 0; }
#define WAITS(call) \
  int call() { return capturing ? fail(cudaErrorStreamCaptureUnsupported) : (waits++, 0); }

SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cudaSetDevice) SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaEventQuery) SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cudaHostRegister) SUCCEEDS(cudaHostUnregister)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode) SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy) SUCCEEDS(cudaDeviceSetGraphMemAttribute)
SUCCEEDS(cudaUserObjectRelease) SUCCEEDS(cudaGraphRetainUserObject) SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaPopCallConfiguration)
MAKES_HANDLE(cudaEventCreate) MAKES_HANDLE(cudaEventCreateWithFlags) MAKES_HANDLE(cudaStreamCreate)
MAKES_HANDLE(cudaStreamCreateWithFlags) MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cuCtxGetCurrent) MAKES_HANDLE(cudaDeviceGetDefaultMemPool)
MAKES_HANDLE(cudaUserObjectCreate)
GIVES(cudaGetDevice, 0) GIVES(cudaGetDeviceCount, 1)
GIVES(cudaDriverGetVersion, 13000)
GIVES(cudaRuntimeGetVersion, 13000)
WAITS(cudaDeviceSynchronize) WAITS(cudaStreamSynchronize) WAITS(cudaEventSynchronize)
LAUNCHES(cudaLaunchKernel) LAUNCHES(__cudaLaunchKernel) LAUNCHES(cudaLaunchKernelExC)

/* The device. */

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0, *active = 1;
  return 0;
}
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -5; return 0; }
int cudaStreamGetPriority(void *stream, int *out) { *out = 0; return 0; }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 1; return 0; }

int cudaDeviceGetAttribute(int *out, int what) {
  *out = what == cudaDevAttrComputeCapabilityMajor   ? capability / 10
         : what == cudaDevAttrComputeCapabilityMinor ? capability % 10
                                                     : 1;
  return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *p) {
  memset(p, 0, sizeof *p);
  strcpy(p->name, name);
  p->totalGlobalMem = capacity, p->major = capability / 10, p->minor = capability % 10;
  p->warpSize = 32, p->multiProcessorCount = 28;
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 1536;
  p->sharedMemPerBlock = 49152, p->regsPerMultiprocessor = 65536;
  for (int i = 0; i < 3; i++) p->maxGridSize[i] = 65535, p->maxThreadsDim[i] = 1024;
  return 0;
}

/* Memory. In front of a block are its size, and whether a capture made it. */

#define ALIGNMENT 512
static pthread_mutex_t books = PTHREAD_MUTEX_INITIALIZER;

static char *new_block(size_t size) {
  char *block = (char *)memalign(ALIGNMENT, size + ALIGNMENT) + ALIGNMENT;
  ((size_t *)block)[-1] = size, ((size_t *)block)[-2] = capturing;
  if (size < 1 << 26) memset(block, 255, size); /* it reads as NaN until it is written */
  return block;
}
static size_t size_of(char *block) { return ((size_t *)block)[-1]; }

static int is_captured(char *block) { return ((size_t *)block)[-2] != 0; }

static int take(size_t size) {
  if (used + size > capacity) return fail(cudaErrorMemoryAllocation);
  __sync_add_and_fetch(&used, size);
  return 0;
}

int cudaMalloc(char **block, size_t size) {
  if (take(size)) return last_error;
  *block = new_block(size);
  return 0;
}
int cudaFree(char *block) {
  if (block) __sync_sub_and_fetch(&used, size_of(block)), free(block - ALIGNMENT);
  return 0;
}
int cuMemAlloc_v2(char **block, size_t size) { return cudaMalloc(block, size); }
int cuMemFree_v2(char *block) { return cudaFree(block); }
int cudaMemGetInfo(size_t *left, size_t *all) { *left = capacity - used, *all = capacity; return 0; }

int cudaHostAlloc(void **block, size_t size) { *block = memalign(ALIGNMENT, size); return 0; }
int cudaFreeHost(void *block) { free(block); return 0; }
int cudaMemcpy(void *to, void *from, size_t size) { memmove(to, from, size); waits++; return 0; }
int cudaMemcpyAsync(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemset(void *to, int byte, size_t size) { memset(to, byte, size); return 0; }
int cudaMemsetAsync(void *to, int byte, size_t size) { return cudaMemset(to, byte, size); }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes) {
  memset(attributes, 0, sizeof *attributes);
  attributes->type = cudaMemoryTypeDevice;
  return 0;
}

/* cudaMallocAsync's pool. It keeps what it has once reserved, until it is trimmed. */

static size_t in_use, in_use_high, reserved, reserved_high;
static size_t with_waste(size_t size) { return size + size * pool_waste / 100; }

int cudaMallocAsync(char **block, size_t size) {
  pthread_mutex_lock(&books);
  size_t needed = with_waste(in_use + size);
  int error = needed > reserved ? take(needed - reserved) : 0;
  if (!error) {
    in_use += size;
    if (needed > reserved) reserved = needed;
    if (in_use > in_use_high) in_use_high = in_use;
    if (reserved > reserved_high) reserved_high = reserved;
    *block = new_block(size);
  }
  pthread_mutex_unlock(&books);
  return error;
}

int cudaFreeAsync(char *block) {
  if (!block) return 0;
  pthread_mutex_lock(&books);
  in_use -= size_of(block);
  pthread_mutex_unlock(&books);
  if (!is_captured(block)) free(block - ALIGNMENT); /* a graph keeps its addresses */
  return 0;
}

int cudaMemPoolTrimTo() {
  pthread_mutex_lock(&books);
  if (reserved > in_use) __sync_sub_and_fetch(&used, reserved - in_use), reserved = in_use;
  pthread_mutex_unlock(&books);
  return 0;
}

int cudaMemPoolGetAttribute(void *pool, int what, size_t *out) {
  *out = what == cudaMemPoolAttrUsedMemHigh          ? in_use_high
         : what == cudaMemPoolAttrReservedMemHigh    ? reserved_high
         : what == cudaMemPoolAttrReservedMemCurrent ? reserved
                                                     : in_use;
  return 0;
}
int cudaMemPoolSetAttribute(void *pool, int what) {
  if (what == cudaMemPoolAttrUsedMemHigh) in_use_high = in_use;
  if (what == cudaMemPoolAttrReservedMemHigh) reserved_high = reserved;
  return 0;
}
int cudaDeviceGetGraphMemAttribute(int device, int what, size_t *out) { *out = 0; return 0; }

/* Graphs. A graph is its number. kernels.py keeps its work, and runs that in on_replay. */

int cudaStreamBeginCapture(size_t stream) { capturing = stream, captures++; return 0; }
int cudaStreamEndCapture(size_t stream, size_t *graph) { capturing = 0, *graph = captures; return 0; }
int cudaStreamIsCapturing(size_t stream, int *is) { *is = capturing && stream == capturing; return 0; }
int cudaStreamGetCaptureInfo(size_t stream, int *is, size_t *id, size_t *graph) {
  if (id) *id = captures;
  if (graph) *graph = captures;
  return cudaStreamIsCapturing(stream, is);
}
int cudaGraphGetNodes(size_t graph, void *nodes, size_t *count) { *count = 1; return 0; }
int cudaGraphInstantiateWithFlags(size_t *runnable, size_t graph) { *runnable = graph; return 0; }
int cudaGraphLaunch(size_t runnable) { on_replay(runnable); return 0; }
