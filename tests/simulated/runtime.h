// What a vendor's driver supplies: cards, memory, streams and generators. The memory is the CPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <set>

namespace sim {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto TYPE = c10::DeviceType::PrivateUse1;

inline std::vector<at::Generator> default_generators;  // one for each card
inline thread_local DeviceIndex current = 0;
inline std::atomic<bool> failed = false;

inline Device card(DeviceIndex index = -1) {
  TORCH_CHECK(index < std::ssize(default_generators), "sim error: invalid device ordinal ", int(index));
  return {TYPE, index < 0 ? current : index};
}

// As on a GPU, a kernel's error shows only when the host waits for the card, and then every time.
inline void wait() { TORCH_CHECK(!failed, "sim error: an earlier kernel failed"); }

struct CardAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, c10::free_cpu, card()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

struct PinnedAllocator final : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto& blocks = *new std::set<const void*>;  // never destroyed, since tensors may outlive statics

  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(mutex);
    void* data = c10::alloc_cpu(bytes);
    blocks.insert(data);
    return {data, data, release, Device(c10::kCPU)};
  }
  static void release(void* data) {
    std::lock_guard lock(mutex);
    blocks.erase(data);
    c10::free_cpu(data);
  }
  static bool holds(const void* data) {
    std::lock_guard lock(mutex);
    return blocks.contains(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

inline CardAllocator card_allocator;
inline PinnedAllocator pinned_allocator;

// Its position is apart from the CPU generator's, so a checkpoint that forgets it is seen.
struct Generator final : c10::GeneratorImpl {
  at::Generator host;

  explicit Generator(Device device, at::Generator host = at::detail::createCPUGenerator())
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), host(std::move(host)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override { return new Generator(device(), host.clone()); }
};

// Kernels finish before they return, so there is one stream and every event has happened.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return TYPE; }
  DeviceIndex deviceCount() const noexcept override { return default_generators.size(); }
  Device getDevice() const override { return card(); }
  void setDevice(Device device) const override { current = card(device.index()).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  Device exchangeDevice(Device device) const override {
    Device before = card();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, card(device.index())); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream&) const override { wait(); }
  void synchronizeEvent(void*) const override { wait(); }
  void synchronizeDevice(DeviceIndex) const override { wait(); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators[card(index).index()];
  }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(card(index)); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DataPtr data = card_allocator.allocate(bytes);
    data.unsafe_set_device(storage.device());
    if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

inline void start(int cards) {
  for (int index = 0; index < cards; ++index) {
    default_generators.push_back(at::make_generator<Generator>(Device(TYPE, index)));
  }
  c10::SetAllocator(TYPE, &card_allocator);
  c10::impl::DeviceGuardImplRegistrar(TYPE, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace sim
