// The XLA custom call through which JAX launches every evt kernel.
//
// Python packs the kernel's argument struct. This fills in the addresses that only XLA knows, and
// calls the kernel's own C launcher on XLA's stream.
#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace evt::xla_call {

namespace ffi = xla::ffi;

using LaunchFunction = int(void const* arguments, void* workspace, size_t size, void* stream);
using ErrorFunction = char const*();

// Python adds this much to the workspace, since XLA promises less.
constexpr uintptr_t kWorkspaceAlignment = 256;

// `offsets` says where each buffer's address goes in `arguments`: first for the inputs, then for
// the results. Inputs beyond those only give results their first value. The last result is the
// workspace.
ffi::Error launch(void* stream, std::string_view library, std::string_view name,
                  ffi::Span<const uint8_t> arguments, ffi::Span<const int64_t> offsets,
                  ffi::RemainingArgs inputs, ffi::RemainingRets results) {
  // A path stays valid in JAX's compilation cache, where a function's address would not.
  std::unique_ptr<void, int (*)(void*)> const loaded(
      dlopen(std::string(library).c_str(), RTLD_NOW | RTLD_NOLOAD), dlclose);
  if (!loaded) {
    return ffi::Error::Internal("evt: this process has not loaded " + std::string(library));
  }
  auto const find = [&](char const* suffix) {
    return dlsym(loaded.get(), (std::string(name) + suffix).c_str());
  };

  std::vector<uint8_t> packed(arguments.begin(), arguments.end());
  size_t const result_count = results.size() - 1;
  size_t const input_count = offsets.size() - result_count;
  for (size_t i = 0; i < offsets.size(); ++i) {
    void* const address = i < input_count
                              ? inputs.get<ffi::AnyBuffer>(i)->untyped_data()
                              : results.get<ffi::AnyBuffer>(i - input_count).value()->untyped_data();
    std::memcpy(packed.data() + offsets[i], &address, sizeof address);
  }

  ffi::AnyBuffer const workspace = *results.get<ffi::AnyBuffer>(result_count).value();
  uintptr_t const start = reinterpret_cast<uintptr_t>(workspace.untyped_data());
  uintptr_t const padding = -start % kWorkspaceAlignment;

  auto const launcher = reinterpret_cast<LaunchFunction*>(find("_launch"));
  if (launcher(packed.data(), reinterpret_cast<void*>(start + padding),
               workspace.size_bytes() - padding, stream) != 0) {
    return ffi::Error::InvalidArgument(reinterpret_cast<ErrorFunction*>(find("_error"))());
  }
  return ffi::Error::Success();
}

// Adds the parameters of `launch` that follow the stream.
template <class Binding>
auto with_parameters(Binding binding) {
  return std::move(binding)
      .template Attr<std::string_view>("library")
      .template Attr<std::string_view>("name")
      .template Attr<ffi::Span<const uint8_t>>("arguments")
      .template Attr<ffi::Span<const int64_t>>("offsets")
      .RemainingArgs()
      .RemainingRets();
}

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(evt_launch, launch,
                              with_parameters(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>()));
#pragma GCC visibility pop

}  // namespace evt::xla_call
