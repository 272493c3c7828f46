// Shows a card's tensors to a CPU kernel, and brings back what the kernel did. Nothing is copied.
#pragma once

#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>

#include "runtime.h"

namespace sim {

// The aliases of one call.
class Aliases {
 public:
  at::Tensor on_host(const at::Tensor& tensor) {
    for (auto& [original, alias] : tensors_) {
      if (original.is_same(tensor)) return alias;
    }
    at::Tensor alias = tensor.is_cpu() ? tensor : moved(tensor, HOST);
    tensors_.emplace_back(tensor, alias);
    return alias;
  }

  // For a result. One that is an argument, or a view of one, stays so.
  at::Tensor on_card(const at::Tensor& tensor, Device device) {
    for (auto& [original, alias] : tensors_) {
      if (alias.is_same(tensor)) return original;
    }
    return moved(tensor, device);
  }

  // A kernel may resize an argument that it writes to.
  void write_back(const at::Tensor& original) {
    at::Tensor alias = on_host(original);
    for (auto& [card, host] : storages_) {
      if (card.data() == host.data()) continue;
      card.set_data_ptr_noswap(borrowed(host, card.device()));
      card.set_nbytes(host.nbytes());
    }
    describe(original, alias, original.device());
  }

 private:
  static inline const Device HOST{c10::kCPU};
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;  // the card's, and the host's

  static c10::DataPtr borrowed(const c10::Storage& owner, Device device) {
    auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
    return {owner.mutable_data(), new c10::Storage(owner), release, device};
  }

  static at::SparseTensorImpl* sparse(const at::Tensor& tensor) {
    return static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
  }

  c10::Storage moved(const c10::Storage& storage, Device device) {
    for (auto& [card, host] : storages_) {
      if (card.is_alias_of(storage)) return host;
      if (host.is_alias_of(storage)) return card;
    }
    c10::Allocator* allocator = device.is_cpu() ? c10::GetCPUAllocator() : &card_allocator;
    c10::Storage alias(c10::Storage::use_byte_size_t(), storage.nbytes(), borrowed(storage, device), allocator, true);
    storages_.emplace_back(device.is_cpu() ? storage : alias, device.is_cpu() ? alias : storage);
    return alias;
  }

  at::Tensor moved(const at::Tensor& tensor, Device device) {
    c10::DispatchKeySet keys(c10::computeDispatchKey(tensor.scalar_type(), tensor.layout(), device));
    at::Tensor alias = tensor.is_sparse()
        ? at::detail::make_tensor<at::SparseTensorImpl>(keys, tensor.dtype())
        : at::detail::make_tensor<c10::TensorImpl>(moved(tensor.storage(), device), keys, tensor.dtype());
    describe(alias, tensor, device);
    return alias;
  }

  void describe(const at::Tensor& target, const at::Tensor& source, Device device) {
    if (source.is_sparse()) {
      at::SparseTensorImpl *to = sparse(target), *from = sparse(source);
      to->raw_resize_(from->sparse_dim(), from->dense_dim(), from->sizes());
      to->set_indices_and_values_unsafe(moved(from->indices(), device), moved(from->values(), device));
      to->set_coalesced(from->coalesced());
      return;
    }
    c10::TensorImpl* to = target.unsafeGetTensorImpl();
    if (c10::Storage storage = moved(source.storage(), device); !storage.is_alias_of(to->storage())) {
      to->set_storage_keep_dtype(storage);
    }
    if (to->sizes() != source.sizes() || to->strides() != source.strides() ||
        to->storage_offset() != source.storage_offset()) {
      to->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
    }
    to->_set_conj(source.is_conj());
    to->_set_neg(source.is_neg());
  }
};

}  // namespace sim
