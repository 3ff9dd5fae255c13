cmake_minimum_required(VERSION 3.24)
project(smalt VERSION 0.1.0 LANGUAGES CXX)

option(SMALT_PYTHON "Build the Python module" OFF)
option(SMALT_TESTS "Build the C++ tests and examples" OFF)
option(SMALT_FUZZ "Build the fuzzers, which needs clang" OFF)
option(SMALT_UNITY "Compile each component as one unit, which halves a clean build" ON)
option(SMALT_WERROR "Make compiler warnings errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)

if(SMALT_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
                                               ${SKBUILD_SABI_COMPONENT})
  # Build requirements that came as Python packages, wherever pip has put them.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE SMALT_PYTHON_PATH COMMAND_ERROR_IS_FATAL ANY)
endif()

include(SmaltTargets)
add_subdirectory(src)
if(SMALT_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(SMALT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(SMALT_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
include(SmaltInstall)
