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
nanobind_add_module(_native NOMINSIZE ${NATIVE}/module.cpp)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)

install(TARGETS _native LIBRARY DESTINATION endoshot)
