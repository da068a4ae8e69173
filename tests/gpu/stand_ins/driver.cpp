// A stand-in for libcuda.so.1: which GPUs a process sees, and on which it has a context.
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

#include "gpu.h"

namespace {

constexpr size_t CONTEXT_BYTES = 512 << 20;
std::atomic<pid_t> initializedIn;
std::atomic<unsigned> contexts;  // One bit for each device.
std::vector<int> visible;

// As in CUDA, the list ends at the first entry that names no GPU.
std::vector<int> visibleGpus() {
  std::vector<int> gpus;
  const char *mask = getenv("CUDA_VISIBLE_DEVICES");
  if (!mask) {
    for (int gpu = 0; gpu < installedGpus(); gpu++) gpus.push_back(gpu);
    return gpus;
  }
  std::stringstream entries(mask);
  for (std::string entry; getline(entries, entry, ',');) {
    int gpu = -1;
    if (sscanf(entry.c_str(), "GPU-%8x", &gpu) != 1) sscanf(entry.c_str(), "%d", &gpu);
    if (gpu < 0 || gpu >= installedGpus()) break;
    gpus.push_back(gpu);
  }
  return gpus;
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

int gpuOfDevice(int device) { return visible.at(device); }

// A context is a mapping of a file that is named for its GPU, where nvidia-smi can see it.
void createContext(int device) {
  if (contexts.fetch_or(1u << device) >> device & 1) return;
  std::string path = FOLDER "/context-" + std::to_string(gpuOfDevice(device));
  int file = open(path.c_str(), O_RDONLY | O_CREAT, 0644);
  madvise(mmap(nullptr, CONTEXT_BYTES, PROT_NONE, MAP_PRIVATE, file, 0), CONTEXT_BYTES,
          MADV_DONTFORK);
  close(file);
}

// The real driver, too, refuses a process whose parent had initialised it before the fork.
CUresult cuInit(unsigned) {
  static std::once_flag once;
  std::call_once(once, [] {
    visible = visibleGpus();
    initializedIn = getpid();
  });
  if (initializedIn != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  return visible.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  *count = visible.size();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = reinterpret_cast<CUcontext>(&contexts);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = contexts >> device & 1;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char **text) {
  *text = "the stand-in driver does not support this";
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **found, int, cuuint64_t,
                          CUdriverProcAddressQueryResult *status) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *found = dlsym(self, name);
  if (!*found) *found = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*found) *found = reinterpret_cast<void *>(unsupported);
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}
