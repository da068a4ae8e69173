// A stand-in for libnvidia-ml.so.1, by which GPUs are counted and read without starting the driver.
#include <cstdio>

#include "gpu.h"

constexpr int SUCCESS = 0, NOT_SUPPORTED = 3;

extern "C" {

int nvmlInit() { return SUCCESS; }
int nvmlInit_v2() { return SUCCESS; }
int nvmlShutdown() { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = installedGpus();
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, long *handle) {
  *handle = gpu + 1;
  return SUCCESS;
}

int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
  snprintf(text, size, "GPU-%08lx-0000-0000-0000-000000000001", handle - 1);
  return SUCCESS;
}

// Each GPU has figures of its own, which never change: 100 MiB and 10% for the first, and so on.
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *totalFreeUsed) {
  totalFreeUsed[0] = 2ULL << 30;
  totalFreeUsed[2] = handle * (100ULL << 20);
  totalFreeUsed[1] = totalFreeUsed[0] - totalFreeUsed[2];
  return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *gpuAndMemory) {
  gpuAndMemory[0] = gpuAndMemory[1] = handle * 10;
  return SUCCESS;
}

// Older versions of torch ask these when memory runs out.
int nvmlDeviceGetHandleByPciBusId_v2(const char *, long *handle) {
  *handle = 1;
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(long, unsigned *count) {
  *count = 0;
  return SUCCESS;
}

// torch insists that these exist.
int nvmlDeviceGetGpuFabricInfoV() { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2() { return NOT_SUPPORTED; }
}
