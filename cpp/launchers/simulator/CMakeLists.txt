file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(_ext PRIVATE ${sources})
set_source_files_properties(${sources} TARGET_DIRECTORY _ext PROPERTIES UNITY_GROUP simulator)
target_compile_definitions(_ext PRIVATE MLX_PAGED_HAS_SIMULATOR)
target_link_libraries(_ext PRIVATE ${CMAKE_DL_LIBS})

# Compiled kernels link against the extension. Under a soname they bind to the copy that is already
# loaded, so a cached kernel serves every installation. They also take libm from it.
target_link_options(_ext PRIVATE "LINKER:-soname,mlx_paged_simulator.so"
                    "LINKER:--push-state,--no-as-needed,-lm,--pop-state")
