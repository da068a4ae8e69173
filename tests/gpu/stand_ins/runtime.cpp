// A stand-in for libcudart.so. Device memory is host memory, and kernels do nothing: kernels.py
// computes them. One thread plays the GPU. It runs the copies, events and collectives of all
// streams in order, so the CPU runs ahead and blocks in .item(), as it does with a card. Only a
// new stream, until it first waits for an event, is apart from that queue and does its work at once.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "gpu.h"

#define TRY(call) \
  if (cudaError_t error = call) return error

struct CUstream_st {
  std::atomic<bool> isApart = true;
};

struct CUevent_st {
  long job = 0;
  std::shared_ptr<std::chrono::steady_clock::time_point> time =
      std::make_shared<std::chrono::steady_clock::time_point>();
};

namespace {

constexpr size_t MEMORY_BYTES = 2UL << 30;

struct Block {
  size_t size;
  cudaMemoryType type;
  int device;
};

struct State {
  std::mutex lock;
  std::condition_variable changed;
  std::deque<std::function<void()>> jobs;
  std::atomic<long> queued = 0, done = 0;
  std::map<const char *, Block> blocks;
};

State &state = *new State;       // Never destroyed, since the GPU's thread outlives exit().
std::atomic<cudaError_t> fault;  // It stays, as a device-side assert does.
thread_local int current;

void runJobs() {
  std::unique_lock held(state.lock);
  while (true) {
    state.changed.wait(held, [] { return !state.jobs.empty(); });
    auto job = std::move(state.jobs.front());
    state.jobs.pop_front();
    held.unlock();
    if (!fault) job();
    held.lock();
    state.done++;
    state.changed.notify_all();
  }
}

cudaError_t waitFor(long job) {
  std::unique_lock held(state.lock);
  state.changed.wait(held, [=] { return state.done >= job; });
  return fault;
}

cudaError_t query(long job) {
  TRY(fault);
  return state.done >= job ? cudaSuccess : cudaErrorNotReady;
}

bool isApart(cudaStream_t stream) { return stream > cudaStreamPerThread && stream->isApart; }

// The job that a stream's next work comes after.
long lastJob(cudaStream_t stream) { return isApart(stream) ? 0 : state.queued.load(); }

// Spares a short job the change of threads if the GPU is idle.
long runInOrder(cudaStream_t stream, std::function<void()> job) {
  if (state.done < lastJob(stream)) return enqueue(std::move(job));
  job();
  return 0;
}

cudaError_t initialize() { return static_cast<cudaError_t>(cuInit(0)); }

cudaError_t useDevice() {
  TRY(initialize());
  createContext(current);
  return cudaSuccess;
}

cudaError_t allocate(void **address, size_t size, cudaMemoryType type) {
  TRY(useDevice());
  if (size > MEMORY_BYTES) return cudaErrorMemoryAllocation;
  size = std::max<size_t>(size, 1);
  *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::lock_guard held(state.lock);
  state.blocks[static_cast<char *>(*address)] = {size, type, current};
  return cudaSuccess;
}

}  // namespace

long enqueue(std::function<void()> job) {
  std::lock_guard held(state.lock);
  if (!state.queued) inBackground(runJobs);
  state.jobs.push_back(std::move(job));
  state.changed.notify_all();
  return ++state.queued;
}

extern "C" {

// For kernels.py and tests/gpu/device.py.

void standInDrain() { waitFor(state.queued); }

void standInDrainStream(cudaStream_t stream) { waitFor(lastJob(stream)); }

void standInBusy(int milliseconds) {
  enqueue([=] { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); });
}

void standInAssert() {
  enqueue([] { fault = cudaErrorAssert; });
}

// Devices.

cudaError_t cudaDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **found, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult *status) {
  if (status) *status = cudaDriverEntryPointSuccess;
  return static_cast<cudaError_t>(cuGetProcAddress(name, found, version, flags, nullptr));
}

cudaError_t cudaGetDeviceCount(int *count) {
  cudaError_t error = initialize();
  cuDeviceGetCount(count);
  return error;
}

cudaError_t cudaGetDevice(int *device) {
  *device = current;
  return initialize();
}

cudaError_t cudaSetDevice(int device) {
  int count;
  TRY(cudaGetDeviceCount(&count));
  if (device < 0 || device >= count) return cudaErrorInvalidDevice;
  current = device;
  return useDevice();
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  TRY(initialize());
  *properties = {};
  strcpy(properties->name, "Stand-in GPU");
  properties->uuid.bytes[3] = gpuOfDevice(device);
  properties->uuid.bytes[15] = 1;
  properties->major = 9;
  properties->totalGlobalMem = MEMORY_BYTES;
  // torch divides by these when it shapes a kernel's launch.
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = 1024;
    properties->maxGridSize[axis] = 65535;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) {
  *value = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device) {
  snprintf(text, size, "0000:%02x:00.0", gpuOfDevice(device));
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  TRY(useDevice());
  return waitFor(state.queued);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int,
                                                                   size_t, unsigned) {
  *blocks = 1;
  return cudaSuccess;
}

// Memory.

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *free = *total = MEMORY_BYTES;
  return useDevice();
}

cudaError_t cudaMalloc(void **address, size_t size) {
  return allocate(address, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned) {
  return allocate(address, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *address) {
  TRY(cudaDeviceSynchronize());
  std::lock_guard held(state.lock);
  auto block = state.blocks.extract(static_cast<char *>(address));
  if (block) munmap(address, block.mapped().size);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *pointer) {
  auto address = static_cast<const char *>(pointer);
  *found = {};
  std::lock_guard held(state.lock);
  auto next = state.blocks.upper_bound(address);
  if (next == state.blocks.begin()) return cudaSuccess;
  auto &[start, block] = *std::prev(next);
  if (address < start + block.size) {
    found->type = block.type;
    found->device = block.device;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  TRY(useDevice());
  if (kind == cudaMemcpyHostToDevice) {  // The caller may free its buffer at once.
    std::string staged(static_cast<const char *>(from), size);
    runInOrder(stream, [=] { memcpy(to, staged.data(), size); });
  } else {
    runInOrder(stream, [=] { memmove(to, from, size); });
  }
  return fault;
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t size, cudaStream_t) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, nullptr);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind) {
  TRY(cudaMemcpyAsync(to, from, size, kind, nullptr));
  return cudaDeviceSynchronize();
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  runInOrder(stream, [=] { memset(to, value, size); });
  return fault;
}

// Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
  *stream = new CUstream_st;
  return useDevice();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t, unsigned) {
  if (isApart(stream)) stream->isApart = false;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  TRY(useDevice());
  return waitFor(lastJob(stream));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(lastJob(stream)); }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *, cudaGraph_t *, const cudaGraphNode_t **,
                                     const cudaGraphEdgeData **, size_t *) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  *event = new CUevent_st;
  return useDevice();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  auto time = event->time;
  event->job = runInOrder(stream, [=] { *time = std::chrono::steady_clock::now(); });
  return fault;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event->job); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return waitFor(event->job); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  TRY(query(std::max(start->job, end->job)));
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

// Errors.

const char *cudaGetErrorName(cudaError_t) { return "cudaErrorOfTheStandIn"; }

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorNotReady: return "device not ready";
    default: return "operation not supported";
  }
}
}
