// Global memory and LDS, with the checks that the hardware does not make.
#pragma once

#include <cstring>
#include <span>

#include "instruction.h"

struct Region {
  u64 begin, size, writable;
};

// Device addresses are the host's, and only the listed regions may be touched.
class GlobalMemory {
 public:
  explicit GlobalMemory(std::span<const Region> regions) : regions_(regions) {}

  void* at(u64 address, u64 size, bool writes) {
    auto allows = [&](const Region& region) {
      u64 offset = address - region.begin;
      return offset < region.size && size <= region.size - offset && region.writable >= writes;
    };
    for (size_t tried = 0; !allows(regions_[recent_]); recent_ = (recent_ + 1) % regions_.size()) {
      if (++tried == regions_.size()) {
        throw Fault(std::string(writes ? "write" : "read") + " out of bounds");
      }
    }
    return reinterpret_cast<void*>(address);
  }

 private:
  std::span<const Region> regions_;
  size_t recent_ = 0;
};

// Remembers who touched each byte, so that a race is found in whatever order the waves run.
class Lds {
 public:
  static constexpr int kMaxWaves = 16;

  explicit Lds(size_t size) : data_(size), history_(size) {}

  void read(int wave, u32 address, u32 size, void* to) {
    for (History& byte : touch(address, size)) {
      if (!byte.writers) throw Fault("read of unwritten LDS");
      if (!(byte.writers >> wave & 1)) {
        if (byte.written_in == phase_) throw Fault("LDS race: no barrier between write and read");
        if (byte.ticket > published_[byte.last_writer][byte.queue]) throw Fault(kUnawaited);
      } else if (byte.queue == kGlobalQueue && byte.last_writer == wave &&
                 byte.ticket > landed_[wave][kGlobalQueue]) {
        throw Fault(kUnawaited);
      }
      if (byte.read_in != phase_) byte.readers = 0;
      byte.read_in = phase_;
      byte.readers |= 1 << wave;
    }
    std::memcpy(to, &data_[address], size);
  }

  // Waves may write a byte at the same time only if they agree on its value.
  void write(int wave, Queue queue, u32 ticket, u32 address, u32 size, const void* from) {
    const u8* value = static_cast<const u8*>(from);
    const u16 others = ~(1 << wave);
    for (History& byte : touch(address, size)) {
      bool repeats = byte.writers && data_[address] == *value;
      bool concurrent = byte.written_in == phase_;
      if (!repeats && byte.read_in == phase_ && byte.readers & others) {
        throw Fault("LDS race: no barrier between read and write");
      }
      if (!repeats && concurrent && byte.writers & others) {
        throw Fault("LDS race: no barrier between two writes");
      }
      byte.writers = (concurrent ? byte.writers : 0) | 1 << wave;
      byte.written_in = phase_, byte.ticket = ticket, byte.last_writer = wave, byte.queue = queue;
      data_[address++] = *value++;
    }
  }

  void land(int wave, const std::array<u32, kQueues>& tickets) { landed_[wave] = tickets; }

  // A barrier shows other waves only the writes that their own wave has waited for.
  void pass_barrier() {
    published_ = landed_;
    ++phase_;
  }

 private:
  static constexpr const char* kUnawaited = "missing wait: an LDS write may not have landed";

  struct History {
    u32 written_in, read_in, ticket;
    u16 writers, readers;
    u8 last_writer, queue;
  };

  std::span<History> touch(u32 address, u32 size) {
    if (u64{address} + size > data_.size()) throw Fault("LDS access out of bounds");
    return {&history_[address], size};
  }

  std::vector<u8> data_;
  std::vector<History> history_;
  std::array<std::array<u32, kQueues>, kMaxWaves> landed_{}, published_{};
  u32 phase_ = 1;
};
