// The ranks of a stand-in NCCL communicator, joined pairwise by Unix sockets.
#pragma once
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "gpu.h"

enum Channel { SETUP, COLLECTIVE, POINT_TO_POINT };

struct Aborted {};

struct ncclComm {
  const std::string name;
  const int rank, size;
  int splits = 0;
  std::atomic<ncclResult_t> error = ncclSuccess;
  // NCCL notices the death of a peer over the network, and never within a host.
  std::vector<bool> overNetwork;

  // Blocks until every rank has come, as NCCL's bootstrap does.
  ncclComm(const std::string &name, int rank, int size)
      : name(name), rank(rank), size(size), overNetwork(size), sockets(size, -1), gone(size) {
    int listener = newSocket();
    sockaddr_un own = address(rank);
    bind(listener, reinterpret_cast<sockaddr *>(&own), sizeof own);
    listen(listener, size);
    for (int peer = 0; peer < rank; peer++) {
      sockaddr_un theirs = address(peer);
      sockets[peer] = newSocket();
      while (connect(sockets[peer], reinterpret_cast<sockaddr *>(&theirs), sizeof theirs))
        usleep(5000);
      write(sockets[peer], &rank, sizeof rank);
    }
    for (int missing = size - rank - 1; missing;) {
      int peer, socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
      if (!read(socket, &peer, sizeof peer)) continue;
      sockets[peer] = socket;
      missing--;
    }
    ::close(listener);
    for (int peer = 0; peer < size; peer++)
      if (peer != rank) inBackground([=] { listenTo(peer); });
  }

  void send(int peer, Channel channel, const std::string &data) {
    if (peer == rank) return deliver(peer, channel, data);
    Header header{channel, data.size()};
    std::lock_guard held(sending);
    write(sockets[peer], &header, sizeof header);
    write(sockets[peer], data.data(), data.size());
  }

  std::string receive(int peer, Channel channel) {
    std::unique_lock held(lock);
    auto &messages = inbox[{peer, channel}];
    while (messages.empty()) {
      if (closed) throw Aborted();
      if (gone[peer] && overNetwork[peer]) error = ncclRemoteError;
      changed.wait(held);
    }
    std::string data = std::move(messages.front());
    messages.pop_front();
    return data;
  }

  // Every rank's data, by rank.
  std::vector<std::string> exchange(Channel channel, const std::string &data) {
    std::vector<std::string> all;
    for (int peer = 0; peer < size; peer++) send(peer, channel, data);
    for (int peer = 0; peer < size; peer++) all.push_back(receive(peer, channel));
    return all;
  }

  [[noreturn]] void hang() {
    std::unique_lock held(lock);
    changed.wait(held, [this] { return closed; });
    throw Aborted();
  }

  void close() {
    std::scoped_lock held(lock, sending);
    closed = true;
    for (int socket : sockets) shutdown(socket, SHUT_RDWR);
    changed.notify_all();
  }

 private:
  struct Header {
    Channel channel;
    size_t size;
  };

  std::vector<int> sockets;
  std::vector<bool> gone;
  bool closed = false;
  std::map<std::pair<int, Channel>, std::deque<std::string>> inbox;
  std::mutex lock, sending;
  std::condition_variable changed;

  static int newSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

  // An abstract address, which leaves no file behind.
  sockaddr_un address(int peer) const {
    sockaddr_un address{AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "nccl-%s-%d", name.c_str(), peer);
    return address;
  }

  static bool read(int socket, void *to, size_t size) {
    for (ssize_t count; size; size -= count, to = static_cast<char *>(to) + count)
      if ((count = TEMP_FAILURE_RETRY(recv(socket, to, size, 0))) <= 0) return false;
    return true;
  }

  static void write(int socket, const void *from, size_t size) {
    for (ssize_t count; size; size -= count, from = static_cast<const char *>(from) + count)
      if ((count = TEMP_FAILURE_RETRY(::send(socket, from, size, MSG_NOSIGNAL))) < 0) return;
  }

  void deliver(int peer, Channel channel, std::string data) {
    std::lock_guard held(lock);
    inbox[{peer, channel}].push_back(std::move(data));
    changed.notify_all();
  }

  void listenTo(int peer) {
    for (Header header; read(sockets[peer], &header, sizeof header);) {
      std::string data(header.size, 0);
      if (!read(sockets[peer], data.data(), data.size())) break;
      deliver(peer, header.channel, std::move(data));
    }
    std::scoped_lock held(lock, sending);
    gone[peer] = true;
    ::close(sockets[peer]);
    sockets[peer] = -1;
    changed.notify_all();
  }
};
