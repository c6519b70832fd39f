cmake_minimum_required(VERSION 3.18)
project(endoshot LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

option(ENDOSHOT_SANITIZE "Build with AddressSanitizer" OFF)
if(ENDOSHOT_SANITIZE)
  add_compile_options(-fsanitize=address -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=address)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP REQUIRED)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

set(NATIVE kernels/native)
set(SMALL_KERNELS ${NATIVE}/adam.cpp ${NATIVE}/gather.cpp ${NATIVE}/ranking.cpp ${NATIVE}/topk.cpp)
# A square root that may set errno cannot be vectorised. Without contraction, a loop's vector body and its
# scalar tail round alike, so results do not depend on where threads split the work.
set_source_files_properties(${SMALL_KERNELS} PROPERTIES COMPILE_OPTIONS "-fno-math-errno;-ffp-contract=off")
nanobind_add_module(_native NOMINSIZE ${NATIVE}/module.cpp ${NATIVE}/dense/bindings.cpp
                    ${NATIVE}/heads/bindings.cpp ${SMALL_KERNELS})
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)

# The dense-block kernels are compiled once per instruction set and precision; the module chooses when it runs.
function(add_dense_kernels set element lanes)
  set(name ${set}_${element})
  add_library(${name} OBJECT ${NATIVE}/dense/kernels.cpp)
  target_compile_definitions(${name} PRIVATE TABLE=${name} ELEMENT=${element} LANES=${lanes})
  target_compile_options(${name} PRIVATE -fno-math-errno -ffp-contract=fast -Wno-psabi ${ARGN})
  target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

function(add_head_steps set lanes)
  add_library(${set}_steps OBJECT ${NATIVE}/heads/steps.cpp)
  target_compile_definitions(${set}_steps PRIVATE STEPS=${set}_steps LANES=${lanes})
  target_compile_options(${set}_steps PRIVATE -fno-math-errno -ffp-contract=fast -fopenmp-simd -Wno-psabi ${ARGN})
  target_link_libraries(_native PRIVATE ${set}_steps)
endfunction()

add_head_steps(portable 4)
if(ENDOSHOT_SANITIZE)
  add_head_steps(portable16 16 -O1)
endif()
foreach(element float Bf16)
  add_dense_kernels(portable ${element} 4)
  if(ENDOSHOT_SANITIZE)
    target_compile_definitions(_native PRIVATE ENDOSHOT_SANITIZE)
    add_dense_kernels(portable16 ${element} 16 -O1)
  endif()
endforeach()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_native PRIVATE ENDOSHOT_X86)
  add_dense_kernels(avx2 float 8 -mavx2 -mfma -mtune=skylake)
  add_dense_kernels(avx2 Bf16 8 -mavx2 -mfma -mtune=skylake)
  add_dense_kernels(avx512 float 16 -mavx512f -mfma)
  add_dense_kernels(avx512 Bf16 16 -mavx512f -mavx512bw -mavx512bf16 -mfma)
  add_head_steps(avx2 8 -mavx2 -mfma -mtune=skylake)
  add_head_steps(avx512 16 -mavx512f -mfma)
endif()

install(TARGETS _native LIBRARY DESTINATION endoshot)
