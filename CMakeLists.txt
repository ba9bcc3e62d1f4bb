cmake_minimum_required(VERSION 3.26)
project(jax_topk LANGUAGES CXX)

set(JAX_TOPK_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (if nvcc is found)")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# jaxlib is located, not imported: only its headers are needed.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(JAX_TOPK_XLA_INCLUDE "" CACHE PATH "XLA's FFI headers, if not those of the build's jaxlib")
if(NOT JAX_TOPK_XLA_INCLUDE)
  set(JAX_TOPK_XLA_INCLUDE "${JAXLIB_DIR}/include")
endif()

function(add_ffi_module name description)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE ${ARGN})
  target_include_directories(${name} PRIVATE .)
  target_include_directories(${name} SYSTEM PRIVATE "${JAX_TOPK_XLA_INCLUDE}")
  target_compile_definitions(${name} PRIVATE JAX_TOPK_DESCRIPTION="${description}")
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION jax_topk/_core)
endfunction()

add_ffi_module(_cpu "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
               cpu/abreast.cc cpu/dispatch.cc cpu/mask.cc cpu/merge.cc cpu/module.cc
               cpu/products.cc cpu/ranks.cc cpu/select.cc cpu/summarise.cc cpu/temper.cc cpu/top_k.cc)
# It lets a marked loop regroup its sum, and needs no OpenMP library.
target_compile_options(_cpu PRIVATE $<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-fopenmp-simd>)

include(cmake/cuda.cmake)
if(JAX_TOPK_WITH_CUDA)
  file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS cuda/*.cu)
  file(GLOB hopper_sources CONFIGURE_DEPENDS cuda/ops/matmul/*.cu)
  list(REMOVE_ITEM kernel_sources ${hopper_sources})
  add_library(kernels STATIC ${kernel_sources})
  set(libraries kernels)
  if(JAX_TOPK_RUNS_ON_HOPPER)
    add_library(hopper_kernels STATIC ${hopper_sources})
    # Their instructions exist on that one architecture, and Python calls them nowhere else.
    set_target_properties(hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
    target_compile_definitions(hopper_kernels INTERFACE JAX_TOPK_WITH_HOPPER)
    list(APPEND libraries hopper_kernels)
  endif()
  foreach(library ${libraries})
    target_include_directories(${library} PUBLIC . cuda)
    target_link_libraries(${library} PUBLIC CUDA::cudart_static)
    set_target_properties(${library} PROPERTIES CXX_VISIBILITY_PRESET hidden
                                                CUDA_VISIBILITY_PRESET hidden)
  endforeach()

  string(REPLACE ";" " " architectures "${CMAKE_CUDA_ARCHITECTURES}")
  add_ffi_module(_cuda "nvcc ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}" cuda/module.cc)
  target_link_libraries(_cuda PRIVATE ${libraries})
endif()
