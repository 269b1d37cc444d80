# Builds one target's code objects. The tables in python/xsplit/_spec say which there are.
cmake_minimum_required(VERSION 3.25)
project(xsplit_kernels LANGUAGES NONE)

set(XSPLIT_ARCH "" CACHE STRING "A name from python/xsplit/_spec/targets.py, such as sm90")
set(XSPLIT_ONLY "" CACHE STRING "Build only the variants that match this regular expression")
set(XSPLIT_KERNEL_DIR "${CMAKE_BINARY_DIR}/kernels" CACHE PATH "Where code objects are kept")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
set(tool "${Python_EXECUTABLE}" -m xsplit_build)

execute_process(
  COMMAND ${tool} list "${XSPLIT_ARCH}" "--only=${XSPLIT_ONLY}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  OUTPUT_VARIABLE variants
  COMMAND_ERROR_IS_FATAL ANY)

# Every step always runs. The tool skips a code object by the hash of its sources and compiler,
# which is also what the core checks a wheel by.
set(steps)
foreach(variant IN LISTS variants)
  add_custom_command(
    OUTPUT "${variant}"
    COMMAND ${tool} compile "${XSPLIT_ARCH}" "${variant}" "${XSPLIT_KERNEL_DIR}"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    COMMENT "${XSPLIT_ARCH} ${variant}"
    VERBATIM)
  set_source_files_properties("${variant}" PROPERTIES SYMBOLIC TRUE)
  list(APPEND steps "${variant}")
endforeach()

add_custom_target(
  manifest ALL
  COMMAND ${tool} manifest "${XSPLIT_ARCH}" "${XSPLIT_KERNEL_DIR}"
  DEPENDS ${steps}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMENT "${XSPLIT_ARCH} manifest"
  VERBATIM)

install(
  DIRECTORY "${XSPLIT_KERNEL_DIR}/"
  DESTINATION "xsplit_${XSPLIT_ARCH}"
  FILES_MATCHING REGEX "(\\.cubin|\\.hsaco|/manifest\\.json|/__init__\\.py)$")
