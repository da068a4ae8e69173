// A stand-in for libnccl.so.2. Its calls are jobs for the thread that plays the GPU.
#include <cstring>
#include <random>
#include <set>
#include <utility>

#include "communicator.h"

namespace {

using Parts = std::vector<std::string>;  // One for each rank.

struct BFloat16 {
  uint16_t bits;
  BFloat16(float value) {
    uint32_t word;
    memcpy(&word, &value, 4);
    bits = (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t word = bits << 16;
    float value;
    memcpy(&value, &word, 4);
    return value;
  }
};

template <class T>
void fold(const Parts &parts, ncclRedOp_t op, size_t first, size_t count, void *to) {
  auto at = [&](size_t rank, size_t i) { return reinterpret_cast<const T *>(parts[rank].data())[i]; };
  for (size_t i = 0; i < count; i++) {
    T total = at(0, first + i);
    for (size_t rank = 1; rank < parts.size(); rank++) {
      T next = at(rank, first + i);
      switch (op) {
        case ncclProd: total = total * next; break;
        case ncclMax: total = std::max(total, next); break;
        case ncclMin: total = std::min(total, next); break;
        default: total = total + next;
      }
    }
    static_cast<T *>(to)[i] = op == ncclAvg ? T(total / T(parts.size())) : total;
  }
}

struct Type {
  size_t size;
  decltype(&::fold<int>) fold;
};

template <class T>
constexpr Type typeOf = {sizeof(T), fold<T>};

// In the order of ncclDataType_t.
const std::vector<Type> TYPES = {typeOf<int8_t>,   typeOf<uint8_t>, typeOf<int32_t>,
                                 typeOf<uint32_t>, typeOf<int64_t>, typeOf<uint64_t>,
                                 typeOf<_Float16>, typeOf<float>,   typeOf<double>,
                                 typeOf<BFloat16>};

std::string lastError;
thread_local int groupDepth;
thread_local std::vector<std::function<void()>> groupedReceives;

size_t bytes(size_t count, ncclDataType_t type) { return count * TYPES.at(type).size; }

ncclResult_t launch(std::function<void()> kernel) {
  enqueue([=] {
    try {
      kernel();
    } catch (Aborted) {
    }
  });
  return ncclSuccess;
}

// Each rank contributes `size` bytes. Calls that differ between the ranks hang.
ncclResult_t collective(const char *name, ncclComm_t comm, const void *from, size_t size,
                        std::function<void(const Parts &)> finish) {
  return launch([=] {
    std::string own = std::string(static_cast<const char *>(from), size) + name;
    Parts parts = comm->exchange(COLLECTIVE, own);
    for (auto &part : parts)
      if (part.size() != own.size() || part.substr(size) != name) comm->hang();
    finish(parts);
  });
}

// Bytes `first` to `first + size` of each part, one after the other.
void concatenate(const Parts &parts, size_t first, size_t size, void *to) {
  for (size_t rank = 0; rank < parts.size(); rank++)
    parts[rank].copy(static_cast<char *>(to) + rank * size, size, first);
}

ncclResult_t join(ncclComm_t *made, const std::string &name, int rank, int size) {
  auto comm = *made = new ncclComm(name, rank, size);
  int device;
  cudaGetDevice(&device);
  std::string host = getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : "";
  Parts hosts = comm->exchange(SETUP, host);
  Parts gpus = comm->exchange(SETUP, host + "/" + std::to_string(gpuOfDevice(device)));
  for (int peer = 0; peer < size; peer++) comm->overNetwork[peer] = hosts[peer] != host;
  if (std::set(gpus.begin(), gpus.end()).size() == gpus.size()) return ncclSuccess;
  lastError = "Duplicate GPU detected";
  return ncclInvalidUsage;
}

}  // namespace

// Communicators.

ncclResult_t ncclGetVersion(int *version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%x%x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
  return join(made, id.internal, rank, size);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *) {
  return join(made, id.internal, rank, size);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made, ncclConfig_t *) {
  Parts colors = comm->exchange(SETUP, std::to_string(color));
  Parts keys = comm->exchange(SETUP, std::to_string(key));
  int rank = 0, size = 0;
  for (int peer = 0; peer < comm->size; peer++) {
    if (stoi(colors[peer]) != color) continue;
    size++;
    rank += std::pair(stoi(keys[peer]), peer) < std::pair(key, comm->rank);
  }
  std::string name = comm->name + "." + std::to_string(++comm->splits) + "." + colors[comm->rank];
  *made = nullptr;
  return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : join(made, name, rank, size);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) {
  standInDrain();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->close();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  standInDrain();
  return ncclCommAbort(comm);
}

// Errors.

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  *error = comm->error;
  return ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t) { return lastError.c_str(); }

const char *ncclGetErrorString(ncclResult_t error) {
  return error == ncclRemoteError ? "remote process exited or there was a network error"
                                  : "invalid usage (run with NCCL_DEBUG=WARN for details)";
}

// Collectives.

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  return collective(__func__, comm, from, bytes(count, type),
                    [=](auto &parts) { TYPES[type].fold(parts, op, 0, count, to); });
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t) {
  return collective(__func__, comm, from, bytes(count, type), [=](auto &parts) {
    if (comm->rank == root) TYPES[type].fold(parts, op, 0, count, to);
  });
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  return collective(__func__, comm, from, bytes(count, type) * comm->size, [=](auto &parts) {
    TYPES[type].fold(parts, op, count * comm->rank, count, to);
  });
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t) {
  size_t size = bytes(count, type);
  return collective(__func__, comm, comm->rank == root ? from : to, size,
                    [=](auto &parts) { memcpy(to, parts[root].data(), size); });
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t) {
  size_t size = bytes(count, type);
  return collective(__func__, comm, from, size,
                    [=](auto &parts) { concatenate(parts, 0, size, to); });
}

ncclResult_t ncclGather(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t) {
  size_t size = bytes(count, type);
  return collective(__func__, comm, from, size, [=](auto &parts) {
    if (comm->rank == root) concatenate(parts, 0, size, to);
  });
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t) {
  size_t size = bytes(count, type);
  return collective(__func__, comm, from, size * comm->size,
                    [=](auto &parts) { concatenate(parts, size * comm->rank, size, to); });
}

// Sends and receives. Those of a group progress together, so its receives go last.

ncclResult_t ncclGroupStart() {
  groupDepth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!--groupDepth)
    for (auto &receive : std::exchange(groupedReceives, {})) launch(receive);
  return ncclSuccess;
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t) {
  return launch([=] {
    comm->send(peer, POINT_TO_POINT, {static_cast<const char *>(from), bytes(count, type)});
  });
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t) {
  ncclGroupStart();
  groupedReceives.push_back([=] {
    comm->receive(peer, POINT_TO_POINT).copy(static_cast<char *>(to), bytes(count, type));
  });
  return ncclGroupEnd();
}
