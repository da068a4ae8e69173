// What the stand-ins for NVIDIA's libraries share. docs/gpu-testing.md says what they can show.
#pragma once
#include <signal.h>

#include <cstdlib>
#include <functional>
#include <thread>

// The number of GPUs in the machine, whatever CUDA_VISIBLE_DEVICES hides.
inline int installedGpus() {
  const char *count = getenv("STAND_IN_GPUS");
  return count ? atoi(count) : 4;
}

// Starts a thread that leaves every signal to the program's own threads.
inline void inBackground(std::function<void()> body) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  std::thread(std::move(body)).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

// From driver.cpp. A device is an index among the GPUs that this process sees.
int gpuOfDevice(int device);
void createContext(int device);

// From runtime.cpp. Jobs run in order, and each gets a number to wait for.
long enqueue(std::function<void()> job);
extern "C" void standInDrain();
