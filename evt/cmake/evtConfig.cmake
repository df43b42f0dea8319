# evt_add_kernel(<name> FUNCTION <FILE.py:NAME | module:NAME> ARGUMENTS <a> <b> <argument>...
#                [TARGETS <sm>...] [M <fewest rows>:<most rows>]
#                [OPTIONS <option of `evt emit`>...] [DEPENDS <file>...] [TYPES_ONLY])
#
# Makes the library <name>, whose header is <name>.h. With TYPES_ONLY, the header is <name>.hpp, and
# what links the library gets its include folders and flags, but chooses its own architectures.
#
# The files are generated while CMake configures, because which files there are depends on the
# function. CMake configures again when a Python file that was run, or one of DEPENDS, has changed.
# Generated files that stay the same keep their timestamps, and are not compiled again.

cmake_policy(VERSION 3.20...3.31)

# Installed in an environment's share/cmake/evt, this runs that environment's evt.
if(NOT EVT_COMMAND AND NOT DEFINED CACHE{Python3_EXECUTABLE}
   AND CMAKE_CURRENT_LIST_DIR MATCHES "^(.*)/share/cmake/evt$")
  if(EXISTS "${CMAKE_MATCH_1}/bin/evt")
    set(EVT_COMMAND "${CMAKE_MATCH_1}/bin/evt")
  endif()
endif()
if(NOT EVT_COMMAND)
  find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
  set(EVT_COMMAND "${Python3_EXECUTABLE}" -m evt)
endif()
# Functions are global, and this one may be called where those variables are not seen.
set_property(GLOBAL PROPERTY EVT_COMMAND "${EVT_COMMAND}")

# Sets `result` to the strings of the JSON array at the path that the other arguments give.
function(_evt_json_list result json)
  set(items "")
  string(JSON count LENGTH "${json}" ${ARGN})
  foreach(position RANGE ${count})
    if(position LESS count)
      string(JSON item GET "${json}" ${ARGN} ${position})
      list(APPEND items "${item}")
    endif()
  endforeach()
  set(${result} "${items}" PARENT_SCOPE)
endfunction()

function(evt_add_kernel name)
  cmake_parse_arguments(PARSE_ARGV 1 arg TYPES_ONLY "FUNCTION;M" "ARGUMENTS;TARGETS;OPTIONS;DEPENDS")
  if(DEFINED arg_UNPARSED_ARGUMENTS OR NOT DEFINED arg_FUNCTION)
    message(FATAL_ERROR "evt_add_kernel(${name}) needs FUNCTION FILE.py:NAME, and takes ARGUMENTS, "
                        "TARGETS, M, OPTIONS, DEPENDS and TYPES_ONLY")
  endif()
  if(NOT CMAKE_CUDA_COMPILER_LOADED)
    message(FATAL_ERROR "evt_add_kernel(${name}) needs CUDA among the project's LANGUAGES")
  endif()

  get_property(command GLOBAL PROPERTY EVT_COMMAND)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/evt_generated/${name}")
  list(TRANSFORM arg_TARGETS PREPEND "--target=")
  if(DEFINED arg_M OR "M" IN_LIST arg_KEYWORDS_MISSING_VALUES)
    list(APPEND arg_OPTIONS "--m=${arg_M}")
  endif()
  if(arg_TYPES_ONLY)
    list(APPEND arg_OPTIONS --types-only)
  endif()
  execute_process(
    COMMAND ${command} emit "${arg_FUNCTION}" ${arg_ARGUMENTS} "--name=${name}" ${arg_TARGETS}
            ${arg_OPTIONS} "--output=${folder}" --json
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    OUTPUT_VARIABLE manifest
    RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    list(JOIN command " " shown)
    message(FATAL_ERROR "`${shown} emit` could not generate ${name} (${status}); see above")
  endif()

  _evt_json_list(depends "${manifest}" depends)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${depends} ${arg_DEPENDS})
  string(JSON cutlass GET "${manifest}" cutlass)
  set(flags -fmad=false --expt-relaxed-constexpr -DNDEBUG)

  if(arg_TYPES_ONLY)
    add_library(${name} INTERFACE)
    target_include_directories(${name} INTERFACE "${folder}")
    target_include_directories(${name} SYSTEM INTERFACE "${cutlass}")
    target_compile_features(${name} INTERFACE cuda_std_17)
    target_compile_options(${name} INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
    return()
  endif()

  add_library(${name} STATIC)
  # Each source has its own architectures, which a target's property cannot say.
  set_target_properties(${name} PROPERTIES
    CUDA_ARCHITECTURES OFF CUDA_SEPARABLE_COMPILATION OFF
    POSITION_INDEPENDENT_CODE ON CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(${name} INTERFACE "${folder}")
  target_include_directories(${name} SYSTEM PRIVATE "${cutlass}")
  target_compile_features(${name} PRIVATE cuda_std_17)
  target_compile_options(${name} PRIVATE ${flags})
  string(JSON count LENGTH "${manifest}" sources)
  math(EXPR last "${count} - 1")
  foreach(position RANGE ${last})
    string(JSON source GET "${manifest}" sources ${position} path)
    _evt_json_list(gencode "${manifest}" sources ${position} flags)
    target_sources(${name} PRIVATE "${source}")
    set_property(SOURCE "${source}" PROPERTY COMPILE_OPTIONS ${gencode})
  endforeach()
endfunction()
