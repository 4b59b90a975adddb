find_package(CUDAToolkit 12 REQUIRED)
# MLX's CUDA headers include fmt, which its wheel does not ship.
find_path(FMT_INCLUDE_DIR fmt/format.h REQUIRED)

target_sources(_ext PRIVATE compiler.cpp disk_cache.cpp launcher.cpp memory.cpp)
target_compile_definitions(_ext PRIVATE MLX_PAGED_HAS_GPU FMT_HEADER_ONLY)
target_include_directories(_ext SYSTEM PRIVATE ${FMT_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(_ext PRIVATE ${CUDA_cuda_driver_LIBRARY} ${CUDA_nvrtc_LIBRARY})
