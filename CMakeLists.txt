cmake_minimum_required(VERSION 3.25)

project(mlx_paged LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# MLX's structs have other members without it.
add_compile_definitions(NDEBUG)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/cpp
                    ${PROJECT_SOURCE_DIR}/metal ${PROJECT_BINARY_DIR})

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_ROOT)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT
    OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(nanobind CONFIG REQUIRED)
include(cmake/mlx.cmake)

add_subdirectory(cpp/cpu)

nanobind_add_module(_ext NB_STATIC NB_DOMAIN mlx NOMINSIZE)
# Most of a file's time goes to MLX's headers, so each of these folders is compiled as one.
set_target_properties(_ext PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(folder bindings gpu ops)
  file(GLOB sources CONFIGURE_DEPENDS cpp/${folder}/*.cpp)
  target_sources(_ext PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
endforeach()
target_link_libraries(_ext PRIVATE mlx mlx_paged_cpu)
target_compile_options(_ext PRIVATE -O2)

if(APPLE)
  add_subdirectory(cpp/launchers/metal)
  set(launchers metal)
  set_target_properties(_ext PROPERTIES INSTALL_RPATH "@loader_path/../mlx/lib")
else()
  add_subdirectory(cpp/launchers/simulator)
  set(launchers simulator)
  set_target_properties(_ext PROPERTIES INSTALL_RPATH "$ORIGIN/../mlx/lib")
  if(MLX_HAS_CUDA)
    add_subdirectory(cpp/launchers/cuda)
    list(APPEND launchers cuda)
  endif()
endif()

set(toolchain ${PROJECT_SOURCE_DIR}/python/mlx_paged/_toolchain)
file(GLOB_RECURSE embedded CONFIGURE_DEPENDS metal/*.h cpp/launchers/cuda/*.h)
add_custom_command(
  OUTPUT sources.cpp
  COMMAND ${Python_EXECUTABLE} -B ${toolchain}/embed.py --output sources.cpp --targets ${launchers}
  DEPENDS ${embedded} ${toolchain}/embed.py ${toolchain}/translate.py)
add_custom_command(
  OUTPUT constant_ids.stamp
  BYPRODUCTS constant_ids.h
  COMMAND ${Python_EXECUTABLE} -B ${toolchain}/constant_ids.py constant_ids.h
  COMMAND ${CMAKE_COMMAND} -E touch constant_ids.stamp
  DEPENDS ${embedded} ${toolchain}/constant_ids.py ${toolchain}/translate.py)
target_sources(_ext PRIVATE ${PROJECT_BINARY_DIR}/sources.cpp
                            ${PROJECT_BINARY_DIR}/constant_ids.stamp)

# Python reads this before it loads the extension, which another MLX would fail to link.
file(CONFIGURE OUTPUT _build.py CONTENT "MLX_VERSION = \"@MLX_VERSION@\"\n" @ONLY)

install(TARGETS _ext LIBRARY DESTINATION mlx_paged)
install(FILES ${PROJECT_BINARY_DIR}/_build.py DESTINATION mlx_paged)
