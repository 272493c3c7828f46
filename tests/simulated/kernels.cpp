// The kernels of the device, which are the CPU's behind CUDA's rules on mixing devices. Python says who gets which.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include "aliases.h"

namespace sim {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

// Replaces each tensor in an argument or a result.
void map_tensors(IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> function) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); ++index) {
      IValue item = list.get(index);
      map_tensors(item, function);
      list.set(index, item);
    }
    value = list;
  }
}

IValue* last(Stack* stack, size_t count) { return stack->data() + stack->size() - count; }

Device card_of(IValue* arguments, size_t count) {
  std::optional<Device> found;
  for (size_t index = 0; index < count; ++index) {
    if (IValue& value = arguments[index]; value.isDevice() && value.toDevice().type() == TYPE) {
      return card(value.toDevice().index());
    }
    map_tensors(arguments[index], [&](const at::Tensor& tensor) {
      if (!found && tensor.is_privateuseone()) found = tensor.device();
      return tensor;
    });
  }
  return found.value_or(card());
}

at::Generator host_generator(const IValue& given, Device device) {
  at::Generator generator = given.isNone() ? default_generators[device.index()] : given.toGenerator();
  TORCH_CHECK(generator.device().type() == TYPE, "Expected a 'sim' device type for generator but found 'cpu'");
  return generator.get<Generator>()->host;
}

void run_on_host(const OperatorHandle& op, DispatchKeySet keys, Stack* stack, bool may_mix) {
  const auto& formals = op.schema().arguments();
  IValue* arguments = last(stack, formals.size());
  const Device device = card_of(arguments, formals.size());
  c10::DeviceGuard on_that_card(device);
  Aliases aliases;
  std::vector<at::Tensor> written;
  for (size_t index = 0; index < formals.size(); ++index) {
    IValue& value = arguments[index];
    const bool writes = formals[index].alias_info() && formals[index].alias_info()->isWrite();
    const bool are_indices = value.isOptionalTensorList();
    // A fused optimizer reads its lists in the card's memory, even that of the step counts.
    const bool takes_scalar = !writes && !(value.isTensorList() && op.schema().name().starts_with("aten::_fused_"));
    map_tensors(value, [&](const at::Tensor& tensor) {
      const bool excused = may_mix || (tensor.is_cpu() && (are_indices || (tensor.dim() == 0 && takes_scalar)));
      TORCH_CHECK(excused || tensor.device() == device, "Expected all tensors to be on the same device, but ",
                  op.schema().name(), " found at least two devices, ", device, " and ", tensor.device());
      if (writes && !tensor.is_cpu()) written.push_back(tensor);
      return aliases.on_host(tensor);
    });
    if (value.isDevice()) value = Device(c10::kCPU);
    if (formals[index].name() == "generator") value = host_generator(value, device);
  }
  {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    const bool sparse = keys.highestPriorityTypeId() == DispatchKey::SparsePrivateUse1;
    op.redispatchBoxed(DispatchKeySet(sparse ? DispatchKey::SparseCPU : DispatchKey::CPU), stack);
  }
  for (const at::Tensor& tensor : written) aliases.write_back(tensor);
  const size_t results = op.schema().returns().size();
  for (IValue* result = last(stack, results); result != last(stack, 0); ++result) {
    map_tensors(*result, [&](const at::Tensor& tensor) { return aliases.on_card(tensor, device); });
  }
}

void compute(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) { run_on_host(op, keys, stack, false); }

// A copy, or the reading of a number. It may mix devices, and waits for the card if the host gets the result.
void transfer(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  run_on_host(op, keys, stack, true);
  if (!stack->back().isTensor() || stack->back().toTensor().is_cpu()) wait();
}

// For a kernel that touches only shapes and storages, and so serves any device.
void rearrange(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  c10::DeviceGuard on_that_card(last(stack, op.schema().arguments().size())->toTensor().device());
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

void host_alias(const OperatorHandle&, DispatchKeySet, Stack* stack) {
  stack->back() = Aliases().on_host(stack->back().toTensor());
}

void default_generator(const OperatorHandle&, DispatchKeySet, Stack* stack) {
  stack->back() = default_generators[card(stack->back().toInt()).index()];
}

c10::KernelFunction kernel_named(std::string_view name) {
  if (name == "compute") return c10::KernelFunction::makeFromBoxedFunction<compute>();
  if (name == "transfer") return c10::KernelFunction::makeFromBoxedFunction<transfer>();
  if (name == "rearrange") return c10::KernelFunction::makeFromBoxedFunction<rearrange>();
  if (name == "host_alias") return c10::KernelFunction::makeFromBoxedFunction<host_alias>();
  TORCH_CHECK(name == "default_generator", "no kernel is named ", name);
  return c10::KernelFunction::makeFromBoxedFunction<default_generator>();
}

}  // namespace
}  // namespace sim

extern "C" {

void sim_start(int cards) { sim::start(cards); }

void sim_fail_later() { sim::failed = true; }

void sim_warn_of_variation() { TORCH_WARN_ONCE("A simulated kernel is non-deterministic."); }

void sim_register(const char* op, const char* overload, const char* key, const char* kernel) {
  // The handle would take the kernel away again, so it is never destroyed.
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      {op, overload}, c10::parseDispatchKey(key), sim::kernel_named(kernel), std::nullopt, nullptr, "sim"));
}
}
