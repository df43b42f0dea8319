# cmake -S examples/cmake -B build -Devt_DIR="$(evt cmake-dir)"
# cmake --build build -j && ctest --test-dir build
cmake_minimum_required(VERSION 3.20)
project(evt_example LANGUAGES CXX CUDA)

set(CMAKE_CXX_STANDARD 17)
find_package(CUDAToolkit REQUIRED)
find_package(evt CONFIG REQUIRED)
enable_testing()

# Two generated functions in a plain C++ program. It runs on any card from SM80 on.
# The first picks its kernel by the card and by m.
evt_add_kernel(linear_gelu
  FUNCTION kernels.py:linear_gelu
  ARGUMENTS "bf16[m,136]" "bf16[328,136].T" "bias=bf16[328]"
  TARGETS sm80 sm90
  M 1:300)
evt_add_kernel(residual_rms
  FUNCTION kernels.py:residual_rms
  ARGUMENTS "bf16[m,k]" "bf16[n,k].T" "residual=bf16[m,n]" eps=1e-6
  TARGETS sm80)
add_executable(two_kernels two_kernels.cpp)
target_link_libraries(two_kernels PRIVATE linear_gelu residual_rms CUDA::cudart_static)
add_test(NAME two_kernels COMMAND two_kernels)

# Just the types, in a kernel that CUTLASS's builders put together. It runs on SM90.
evt_add_kernel(gated_residual TYPES_ONLY
  FUNCTION kernels.py:gated_residual
  ARGUMENTS "bf16[m,k]" "bf16[n,k].T" "residual=bf16[m,n]" "gate=bf16[m,n]" "bias=bf16[n]"
  TARGETS sm90)
add_executable(own_kernel own_kernel.cu)
set_target_properties(own_kernel PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_link_libraries(own_kernel PRIVATE gated_residual)
add_test(NAME own_kernel COMMAND own_kernel)
set_tests_properties(own_kernel PROPERTIES SKIP_RETURN_CODE 77)

# One header of CUTLASS's own nodes, in a kernel of CUTLASS's. It runs on any card from SM80 on.
evt_add_kernel(scaled_silu TYPES_ONLY OPTIONS --stock
  FUNCTION kernels.py:scaled_silu
  ARGUMENTS "bf16[m,k]" "bf16[n,k].T" "scale=f32[m,1]" "bias=bf16[n]"
  TARGETS sm80)
add_executable(stock_tree stock_tree.cu)
set_target_properties(stock_tree PROPERTIES CUDA_ARCHITECTURES 80)
target_link_libraries(stock_tree PRIVATE scaled_silu)
add_test(NAME stock_tree COMMAND stock_tree)
